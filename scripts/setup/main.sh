# shellcheck shell=sh disable=SC2154,SC2034
[ "$(id -u)" = 0 ] || fail "Run this as root."
check_site_files
case ${1-apply} in
    apply)
        [ -z "$conflicts" ] || fail "$conflicts
Nothing was changed. Make that fix, then run gpu-check setup again."
        for part in $parts; do "check_$part" </dev/null; done
        if [ "$parts" != cluster ]; then
            write_glue
            find_own_member </dev/null
            if [ -n "$own" ]; then $gpu_check init </dev/null; fi
        fi
        for part in $parts; do "apply_$part" </dev/null; done
        [ "$parts" = cluster ] || echo "Have each boot run gpu-check init. With a package: systemctl enable gpu-hooks-init"
        ;;
    undo)
        for part in cluster node; do
            case $parts in *$part*) "undo_$part" </dev/null ;; esac
        done
        ;;
    *) echo "usage: $0 [undo]" >&2 && exit 64 ;;
esac
