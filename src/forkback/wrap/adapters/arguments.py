"""Reads an agent's command line just well enough to tell its options from its prompt."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple


class Argument(NamedTuple):
    """An option with its values, or a word that belongs to no option."""

    words: tuple[str, ...]
    option: str = ""

    @property
    def value(self) -> str:
        return self.words[-1] if self.words[1:] else self.words[0].partition("=")[2]


def parse(
    words: Sequence[str], switches: Collection[str], variadic: Collection[str] = ()
) -> list[Argument]:
    """An option takes one value, unless it is among the `switches` or is `variadic`."""
    found: list[Argument] = []
    takes_value = False
    for index, word in enumerate(words):
        if word == "--":
            return [*found, Argument(tuple(words[index:]))]
        if word.startswith("-") and word != "-":
            found.append(Argument((word,), word.partition("=")[0]))
            takes_value = "=" not in word and word not in switches
        elif takes_value:
            found[-1] = found[-1]._replace(words=(*found[-1].words, word))
            takes_value = found[-1].option in variadic
        else:
            found.append(Argument((word,)))
    return found


def words_of(arguments: Iterable[Argument]) -> list[str]:
    return [word for argument in arguments for word in argument.words]


def options(arguments: Iterable[Argument], without: Collection[str] = ()) -> list[str]:
    return words_of(each for each in arguments if each.option and each.option not in without)


def operands(arguments: Iterable[Argument]) -> list[str]:
    """The subcommands and the prompt."""
    return words_of(each for each in arguments if not each.option)


def has_option(arguments: Iterable[Argument], names: Collection[str]) -> bool:
    return any(each.option in names for each in arguments)
