"""Workers on branches of their own, under a live supervisor, with their work merged at the end."""
