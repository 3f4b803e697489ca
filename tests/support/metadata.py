"""Shell lines that set and show what `ls` and `cat` do not: hard links and extended attributes."""

SET_XATTR = "python3 -ISc 'import os, sys; os.setxattr(*sys.argv[1:3], sys.argv[3].encode())'"
"""Takes a path, a name and a value."""

LINKS_AND_XATTRS = """python3 -ISc '
import os
files = {}
for top, folders, names in os.walk("."):
    for path in (os.path.join(top, name)[2:] for name in folders + names):
        files.setdefault(os.lstat(path).st_ino, []).append(path)
for paths in sorted(map(sorted, files.values())):
    names = sorted(os.listxattr(paths[0], follow_symlinks=False))
    values = [name + "=" + os.getxattr(paths[0], name).decode("latin-1") for name in names]
    if values or paths[1:]:
        print(*paths, *values)'"""
"""Prints a line for each file that has several names or any attribute."""
