"""Starts bash, zsh and fish with the user's own start-up files, and hooks around each line.

Each hook prints a numbered mark, which shows where in the output it ran. Then it sends `begin` or
`end`, that number, the last status, the directory and the line, and waits until that is recorded.
A line that the shell keeps out of its history, as it begins with a space, is sent as empty.
Where home cannot be written, as under the portable driver, the history is kept only in memory.
"""

import os
import subprocess
from functools import cache
from typing import NamedTuple


class Hooks(NamedTuple):
    start: str
    """The line that starts the shell, with `{}` for its program."""
    files: dict[str, str]
    """These are put in `$FORKBACK_HOOKS`."""


# Bash shows a hook the line only through its history, so it is made to keep every line there.
# PS0 is expanded in a subshell, just before a line runs.
_BASH = r"""
[ -f ~/.bashrc ] && . ~/.bashrc
__forkback_ask() {
  local mark=$BASHPID$RANDOM
  builtin printf '\e]7771;%s\a' "$mark" >/dev/tty
  /bin/sh "$__forkback_hooks/ask" "$1" "$mark" "$2" "$PWD" "${3-}" || :
}
__forkback_line() {
  local line
  line=$(HISTTIMEFORMAT= builtin history 1)
  [[ $line =~ ^\ *[0-9]+[*\ ]\ (.*) ]] && __forkback_text=${BASH_REMATCH[1]} || __forkback_text=
  [[ -n $__forkback_hides && $__forkback_text == ' '* ]]
}
__forkback_begin() {
  local status=$?
  __forkback_line && __forkback_text=
  __forkback_ask begin "$status" "$__forkback_text"
}
__forkback_end() {
  local status=$?
  [[ ${HISTCONTROL-} =~ ignore(space|both) ]] && __forkback_hides=1
  HISTCONTROL= HISTIGNORE=
  __forkback_line && builtin history -d "$((HISTCMD - 1))"
  builtin history -a 2>/dev/null
  [[ ${PS0-} == *__forkback_begin* ]] || PS0='$(__forkback_begin)'${PS0-}
  [[ ${PS1-} == *"($FORKBACK_BRANCH) "* ]] || PS1="($FORKBACK_BRANCH) ${PS1-}"
  __forkback_ask end "$status"
  return "$status"
}
__forkback_hooks=$FORKBACK_HOOKS __forkback_hides=
unset FORKBACK_HOOKS
[[ ${HISTSIZE-} == 0 ]] && HISTSIZE=1 HISTFILE=
set -o history
shopt -s promptvars cmdhist lithist
if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 501)); then
  PROMPT_COMMAND[99]=__forkback_end
else
  PROMPT_COMMAND=__forkback_end$'\n'${PROMPT_COMMAND-}
fi
"""

# zsh reads this in place of the user's .zshenv, and then the rest of their files as usual.
_ZSH = r"""
unset ZDOTDIR
[[ -n $FORKBACK_ZDOTDIR ]] && export ZDOTDIR=$FORKBACK_ZDOTDIR
__forkback_hooks=$FORKBACK_HOOKS
unset FORKBACK_HOOKS FORKBACK_ZDOTDIR
[[ -f ${ZDOTDIR:-$HOME}/.zshenv ]] && source ${ZDOTDIR:-$HOME}/.zshenv
__forkback_ask() {
  local mark=$((++__forkback_marks))
  builtin printf '\e]7771;%s\a' $mark >/dev/tty
  /bin/sh "$__forkback_hooks/ask" "$1" $mark "$2" "$PWD" "${3-}" || :
}
__forkback_begin() {
  local last=$? line=${1:-$3}
  [[ -o hist_ignore_space && $line == ' '* ]] && line=
  __forkback_ask begin $last "$line"
}
__forkback_end() {
  local last=$?
  [[ $PS1 == *"($FORKBACK_BRANCH) "* ]] || PS1="($FORKBACK_BRANCH) $PS1"
  [[ -n ${HISTFILE-} ]] && ! { : >>$HISTFILE } 2>/dev/null && unset HISTFILE
  __forkback_ask end $last
}
setopt no_hup
preexec_functions+=(__forkback_begin)
precmd_functions+=(__forkback_end)
"""

_FISH = r"""
set -g __forkback_hooks $FORKBACK_HOOKS
set -g __forkback_marks 0
set -e FORKBACK_HOOKS
if not /bin/sh -c ': >>"$0"' $__fish_user_data_dir/fish_history 2>/dev/null
  set -g fish_history ''
  # Without this folder, fish would read all of the system's manual anew in each branch.
  mkdir -p $XDG_CACHE_HOME/fish/generated_completions 2>/dev/null
end
function __forkback_ask
  set -g __forkback_marks (math $__forkback_marks + 1)
  printf '\e]7771;%s\a' $__forkback_marks >/dev/tty
  /bin/sh $__forkback_hooks/ask $argv[1] $__forkback_marks $argv[2] $PWD "$argv[3]"
end
function __forkback_begin --on-event fish_preexec
  set -l last $status
  string match -q ' *' -- $argv[1]; and set argv[1] ''
  __forkback_ask begin $last $argv[1]
end
function __forkback_end --on-event fish_postexec
  __forkback_ask end $status
end
function __forkback_return
  return $argv[1]
end
functions -c fish_prompt __forkback_prompt
function fish_prompt
  set -l last $status
  printf '(%s) ' $FORKBACK_BRANCH
  __forkback_return $last
  __forkback_prompt
end
"""

_BY_NAME = {
    "bash": Hooks('exec {} --rcfile "$FORKBACK_HOOKS/bashrc" -i', {"bashrc": _BASH}),
    "zsh": Hooks("FORKBACK_ZDOTDIR=$ZDOTDIR ZDOTDIR=$FORKBACK_HOOKS exec {} -i", {".zshenv": _ZSH}),
    "fish": Hooks("exec {} -i -C 'source $FORKBACK_HOOKS/hooks.fish'", {"hooks.fish": _FISH}),
}
_HAS_PS0 = "((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404))"


@cache
def for_shell(program: str) -> Hooks | None:
    """None for any other shell, and for a bash too old to have PS0, as that of macOS is."""
    name = os.path.basename(program)
    if (
        name == "bash"
        and os.access(program, os.X_OK)
        and subprocess.call([program, "-c", _HAS_PS0], stdin=subprocess.DEVNULL)
    ):
        return None
    return _BY_NAME.get(name)
