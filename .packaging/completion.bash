# Bash completion for avgfs. The program lists its own options, so this never falls behind.
# shellcheck shell=bash

_avgfs() {
    local word=$2 previous=$3 commands="mount exec export plan check unmount" command=mount name argument names="" i
    [[ $COMP_CWORD -gt 1 && " $commands " = *" ${COMP_WORDS[1]} "* ]] && command=${COMP_WORDS[1]}
    for ((i = 1; i < COMP_CWORD; i++)); do
        [[ ${COMP_WORDS[i]} = -- ]] || continue
        [[ $command = exec && $previous = -- ]] && mapfile -t COMPREPLY < <(compgen -c -- "$word")
        return 0
    done
    # Bash makes a word of the "=" in --option=value.
    [[ ${COMP_WORDS[COMP_CWORD]} = = ]] && word="" previous=${COMP_WORDS[COMP_CWORD - 1]}
    [[ $previous = = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}

    while IFS=$'\t' read -r name argument; do
        names+=" $name"
        [[ $name = "$previous" && -n $argument ]] || continue
        # Choices are in lower case, and placeholders in upper case.
        [[ $argument = [[:lower:]]* ]] && mapfile -t COMPREPLY < <(compgen -W "${argument//|/ }" -- "$word")
        return 0
    done < <("${1/#\~/$HOME}" "$command" --list-options 2>/dev/null)

    if [[ $word = -* ]]; then
        mapfile -t COMPREPLY < <(compgen -W "$names" -- "$word")
    elif [[ $COMP_CWORD = 1 ]]; then
        mapfile -t COMPREPLY < <(compgen -W "$commands" -- "$word"; compgen -f -- "$word")
    elif [[ $command = unmount ]]; then
        local point type
        while read -r _ point type _; do
            printf -v point %b "${point//\\/\\0}"
            [[ $type = fuse.avgfs && $point = "$word"* ]] && COMPREPLY+=("$point")
        done </proc/self/mounts
    fi
    return 0
}

complete -o default -o filenames -F _avgfs avgfs
