# bash completion for trimtab
_trimtab() {
    local line=${COMP_LINE:0:COMP_POINT} words kind word
    read -a words <<<"$line"  # not COMP_WORDS, which is cut at each =
    [[ $line == *[^\\]' ' ]] && words+=('')
    # What bash replaces is $2. It starts after an =, unless COMP_WORDBREAKS lacks that.
    local kept=
    [[ $2 == *=* ]] && kept=${2%%=*}=
    COMPREPLY=()
    {
        read -r kind
        while IFS=$'\t' read -r word _; do COMPREPLY+=("$kept$word"); done
    } < <("${1/#\~/$HOME}" complete -- "${words[@]:1}" 2>/dev/null)

    if [[ $kind == files && ${#COMPREPLY[@]} == 0 ]]; then
        compopt -o default
    elif [[ $kind == files ]]; then
        while IFS= read -r word; do COMPREPLY+=("$word"); done < <(compgen -f -- "$2")
    fi
    if [[ ${COMPREPLY[0]} == *[.=] ]]; then
        compopt -o nospace
    fi
}
complete -F _trimtab trimtab
