"""Bridges to other programs and protocols."""
