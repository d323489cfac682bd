#compdef trimtab
_trimtab() {
    local -a lines whole begun
    local line found=1
    lines=("${(@f)$(${~words[1]} complete -- "${(@Q)words[2,CURRENT-1]}" "${(Q)PREFIX}" 2>/dev/null)}")
    compset -P 1 '*='
    for line in "${(@)lines[2,-1]}"; do
        line=${${line/$'\t'/:}%:}
        if [[ ${line%%:*} == *[.=] ]]; then begun+=("$line"); else whole+=("$line"); fi
    done
    _describe -t words word whole && found=0
    _describe -t settings setting begun -S '' && found=0
    [[ $lines[1] == files ]] && _files && found=0
    return found
}

if [[ $funcstack[1] == _trimtab ]]; then
    _trimtab "$@"  # loaded from $fpath
else
    compdef _trimtab trimtab
fi
