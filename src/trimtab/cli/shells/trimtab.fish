# fish completion for trimtab
function __trimtab_complete
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    set -l lines ($words[1] complete -- $words[2..] "$current" 2>/dev/null)
    set -l kept (string match -r -- '^[^=]*=' "$current")
    set -l offers $lines[2..]
    if test "$lines[1]" = files
        set -a offers (__fish_complete_path (string replace -r -- '^[^=]*=' '' "$current"))
    end
    string join \n -- "$kept"$offers
end
complete -c trimtab -f -a '(__trimtab_complete)'
