"""The Model Context Protocol: the tools of other servers, and a server for a branch."""
