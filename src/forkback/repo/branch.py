"""`Branch` lives beside `Repo`."""

from forkback.repo.repo import Branch as Branch
