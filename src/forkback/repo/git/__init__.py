"""A branch's Git repositories: merging them, and bringing their commits to the host."""
