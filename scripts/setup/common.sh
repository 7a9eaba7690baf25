# shellcheck shell=sh disable=SC2154,SC2034
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
host=$(uname -n)

fail() {
    printf '%s\n' "$*" >&2
    exit 1
}

# Makes standard input the file $2, with mode $1. By rename, since a scheduler may be running the old
# one, and nodes may share the folder.
put() {
    new=$(mktemp "${2%/*}/.gpu-hooks.XXXXXX")
    cat >"$new" && chmod "$1" "$new" && mv -f "$new" "$2"
}

# Where our script $1 looks for the site's. Not "$1.site", which a Torque job could pick with -T.
site_of() { echo "${1%/*}/site-${1##*/}"; }

is_ours() { [ -f "$1" ] && grep -qs '^# Installed by gpu-hooks\.' "$1"; }

can_keep() {
    [ ! -e "$1" ] || is_ours "$1" || [ ! -e "$(site_of "$1")" ] ||
        fail "Both $1 and $(site_of "$1") are the site's. Merge them into one."
}

# Moves a script of the site's out of the way, to where ours calls it.
keep() { [ ! -e "$1" ] || is_ours "$1" || mv "$1" "$(site_of "$1")"; }

# Makes a likeness of directory $1 as it was before our scripts came, out of links.
mirror() {
    rm -rf "$1/site.d"
    ls "$1"/site-* >/dev/null 2>&1 || return 0
    mkdir "$1/site.d"
    for entry in "$1"/*; do
        [ "${entry##*/}" = site.d ] || is_ours "$entry" || ln -s "../${entry##*/}" "$1/site.d/"
    done
    for entry in "$1"/site-*; do ln -sf "../${entry##*/}" "$1/site.d/${entry##*/site-}"; done
}

give_back() {
    rm -rf "${1%/*}/site.d"
    back_up_unverified_script "$1"
    if is_ours "$1"; then rm "$1"; fi
    if [ ! -e "$1" ] && [ -e "$(site_of "$1")" ]; then mv "$(site_of "$1")" "$1"; fi
}

# Has our script $1 call the site's program $2, if there is one. It may have arguments.
chain() {
    case $2 in
        "$glue"/*) ;;
        '' | none | NONE) rm -f "$(site_of "$1")" ;;
        *[[:space:]]*) chain_script "$1" "exec $2" ;;
        *) ln -sfn "$2" "$(site_of "$1")" ;;
    esac
}

# Has our script $1 run the shell commands $2.
chain_script() {
    printf '#!/bin/sh\n%s\n' "$2" | put 755 "$(site_of "$1")"
}

# Notes the command $2 that takes back the change called $1, unless an earlier run has.
remember() {
    mkdir -p "$glue"
    cut -f 1 "$glue/undo-$part" 2>/dev/null | grep -qxF -- "$1" || printf '%s\t%s\n' "$1" "$2" >>"$glue/undo-$part"
}

# The same for what all nodes use, which only the cluster's own script may take away.
remember_shared() { [ "$parts" != cluster ] || remember "$@"; }

is_remembered() { cut -f 1 "$glue"/undo-* 2>/dev/null | grep -qxF -- "$1"; }

# Runs those commands, the latest first. One that fails is kept for the next try.
take_back() {
    [ -e "$glue/undo-$part" ] || return 0
    : >"$work/left"
    tac "$glue/undo-$part" | while IFS= read -r entry; do
        eval "$(printf '%s\n' "$entry" | cut -f 2-)" </dev/null || printf '%s\n' "$entry" >>"$work/left"
    done
    tac "$work/left" >"$glue/undo-$part"
    [ ! -s "$work/left" ] || fail "Some changes could not be taken back. Mend the cause above, and undo again."
    rm "$glue/undo-$part"
}

# A line for each GPU node that this script is for: its name, then RESOURCE=VALUE for each resource.
members() {
    case $parts in
        node | cluster) $gpu_check setup "$scheduler" "--$parts" --members ;;
        *) echo "$member" ;;
    esac
}

# The first member of the node's part is the node itself, if it has a GPU and a driver yet.
find_own_member() {
    own=
    [ ! -x "${gpu_check%% *}" ] || own=$(members 2>"$work/why") || echo "No GPU is counted yet: $(cat "$work/why")"
}

# Has the daemon called $1, whose lock file is $2, read its files again.
reread() {
    pid=$(head -n 1 "$2" 2>/dev/null || true)
    if [ "$(cat "/proc/${pid:-0}/comm" 2>/dev/null)" = "$1" ]; then kill -HUP "$pid"; fi
}

has_group() { [ -z "$group" ] || getent group "$group" >/dev/null || fail "There is no group $group."; }

install_profile() {
    [ -x "${gpu_check%% *}" ] || return 0
    mkdir -p /etc/profile.d
    for name in gpu-hooks.sh gpu-hooks.csh; do put 644 "/etc/profile.d/$name" <"$glue/$name"; done
    if [ -d /etc/csh/login.d ]; then ln -sf /etc/profile.d/gpu-hooks.csh /etc/csh/login.d/; fi
}

remove_profile() {
    rm -f /etc/profile.d/gpu-hooks.sh /etc/profile.d/gpu-hooks.csh /etc/csh/login.d/gpu-hooks.csh
}

# Under cgroup v1, systemd would at times take the jobs of daemon $1 out of their fences.
delegate() {
    [ -d /run/systemd/system ] && [ -d /sys/fs/cgroup/devices ] || return 0
    unit=$(ps -o unit= -C "$1" | awk '/\.service$/ { print $1; exit }')
    [ -n "$unit" ] || return 0
    [ "$(systemctl show --property=Delegate "$unit")" != Delegate=yes ] || return 0
    mkdir -p "/etc/systemd/system/$unit.d"
    # Before systemd 236 only the first counts. From then on, no other controller is switched on.
    printf '[Service]\nDelegate=yes\nDelegate=\nDelegate=devices\n' >"/etc/systemd/system/$unit.d/gpu-hooks.conf"
    systemctl daemon-reload
}

undelegate() { rm -f /etc/systemd/system/*.service.d/gpu-hooks.conf; }
