"""The program that runs in a vendor's machine. It needs only the standard library of Python 3.9."""
