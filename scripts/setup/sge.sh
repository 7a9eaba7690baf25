# shellcheck shell=sh disable=SC2154,SC2034
export SGE_SINGLE_LINE=1
jsv=${SGE_ROOT:-/var/lib/gridengine}/${SGE_CELL:-default}/common/gpu-hooks-jsv

# The value of $2 in the configuration of host $1, which may be global.
own_setting() { qconf -sconf "$1" 2>/dev/null | sed -n "s/^$2  *//p"; }

# The same, or else the cell's.
setting() { { own_setting "$1" "$2" && own_setting global "$2"; } | head -n 1; }

# Sets $2 to $3 in the configuration of $1. With no $3, the host follows the cell again.
configure() {
    # Read once. Were a failure taken for an empty configuration, the rest of it would be lost.
    if qconf -sconf "$1" >"$work/old" 2>/dev/null; then write=-Mconf; else write=-Aconf && : >"$work/old"; fi
    awk -v key="$2" -v value="${3-}" '
        function put() { if (value != "") print key, value; value = "" }
        $1 == key { put(); next }
        NF && !/^#/
        END { put() }' "$work/old" >"$work/$1"
    if [ -s "$work/$1" ]; then
        qconf "$write" "$work/$1"
    elif [ "$write" = -Mconf ]; then
        qconf -dconf "$1"
    fi
}

# An execd notices that its host has gained or lost a configuration only when the cell's changes.
nudge_execds() {
    qconf -sconf | sed '/^#/d' >"$work/global"
    qconf -Mconf "$work/global"
}

site_sensors() { echo "$1" | tr , '\n' | grep -vxF "$glue/load-sensor" | paste -sd , -; }

add_sensor() {
    sensors=$(setting "$1" load_sensor)
    case ,$sensors, in *",$glue/load-sensor,"*) return ;; esac
    remember "$1 load_sensor" "configure $1 load_sensor '$(own_setting "$1" load_sensor)'"
    case $sensors in none | NONE) sensors= ;; esac
    configure "$1" load_sensor "${sensors:+$sensors,}$glue/load-sensor"
}

is_map() { qconf -sc | grep -q "^$1  *[^ ]*  *RSMAP "; }
is_listed() { qconf "$1" | cut -d . -f 1 | grep -qix "${2%%.*}"; }
is_admin_host() { is_listed -sh "$host" 2>/dev/null; }
value_on() { qconf -se "$1" | sed -n 's/^complex_values  *//p' | tr , '\n' | sed -n "s/^$2=//p"; }

# Gives host $1 the amount $3 of $2. $4 are its GPUs' ids, for a map.
set_amount() {
    before=$(value_on "$1" "$2") amount=$3
    if is_map "$2"; then
        [ -z "$before" ] || return 0
        amount="$3($(echo "$4" | tr + ' '))"
    elif [ "$before" -lt "$3" ] 2>/dev/null && [ -z "$shared_logins" ] && ! is_remembered "$1 $2"; then
        echo "$1 keeps its count of $2=$before, although it has $3."
        return
    fi
    [ "$before" != "$amount" ] || return 0
    if [ -n "$before" ]; then back="-mattr exechost complex_values '$2=$before'"; else back="-dattr exechost complex_values $2"; fi
    remember "$1 $2" "qconf $back $1"
    qconf -mattr exechost complex_values "$2=$amount" "$1"
}

# Wires in host $1. The rest is its line from `members`.
enrol() {
    name=$1 ids='' chained=''
    shift
    for value; do
        case $value in +ids=*) ids=${value#*=} ;; +chained=*) chained=${value#*=} ;; esac
    done
    # The hook asks qmaster what each job wants.
    if ! is_listed -sh "$name" && ! is_listed -ss "$name"; then
        remember "$name submits" "qconf -ds $name"
        qconf -as "$name"
    fi
    shepherd=$(setting "$name" shepherd_cmd)
    case $shepherd in
        none | NONE | '' | "$glue/shepherd" | "$chained") ;;
        *) echo "  on $name: ln -sfn $shepherd $glue/site-shepherd" >>"$work/unchained" && return ;;
    esac
    for value; do
        case $value in +*) ;; *) set_amount "$name" "${value%%=*}" "${value#*=}" "$ids" ;; esac
    done
    add_sensor "$name"
    if [ "$shepherd" != "$glue/shepherd" ]; then
        remember "$name shepherd_cmd" "configure $name shepherd_cmd '$(own_setting "$name" shepherd_cmd)'"
        configure "$name" shepherd_cmd "$glue/shepherd"
    fi
}

# $1 are lines from `members`.
enrol_all() {
    echo "$1" | while read -r line; do
        # shellcheck disable=SC2086
        [ -z "$line" ] || enrol $line </dev/null
    done
    nudge_execds
    [ ! -e "$work/unchained" ] ||
        fail "$(echo "These are not wired, since the site's shepherd_cmd would stop running. Do this, and run this script again:" && cat "$work/unchained")"
}

# By when every execd has fetched a change, acted on it and reported.
seconds_to_report() {
    setting global load_report_time | awk -F : '{ for (i = 1; i <= NF; i++) all = all * 60 + $i; print 3 * all + 3 }'
}

# qmaster refuses while a host still reports it.
drop_complex() {
    [ -e "$work/waited" ] || { nudge_execds && seconds_to_report >"$work/waited"; }
    qconf -sc >"$work/old" && grep -v "^$1 " "$work/old" >"$work/complexes" || return
    for left in $(seq "$(cat "$work/waited")" -1 1); do
        if qconf -Mc "$work/complexes" 2>/dev/null; then return; fi
        echo "$((left - 1))" >"$work/waited"
        sleep 1
    done
    qconf -Mc "$work/complexes"
}

add_complexes() {
    qconf -sc >"$work/complexes"
    echo "$complexes" | while read -r name rest; do
        if grep -q "^$name " "$work/complexes"; then continue; fi
        remember_shared "complex $name" "drop_complex $name"
        echo "$name $name $rest" >>"$work/complexes"
    done
    qconf -sc | cmp -s - "$work/complexes" || qconf -Mc "$work/complexes"
}

# Makes the access list (`u`) or quota (`rqs`) called $2 what standard input says. Another node may
# be doing the same.
define() {
    cat >"$work/$2"
    if ! qconf "-s$1" "$2" >"$work/before" 2>/dev/null || ! grep -q "$2" "$work/before"; then
        remember_shared "$1 $2" "qconf -d$(echo "$1" | sed 's/^u$/ul/') $2"
        if qconf "-A$1" "$work/$2" 2>/dev/null; then return; fi
    elif ! is_remembered "$1 $2" && [ "$parts" = cluster ]; then
        remember "$1 $2" "redefine $1 $2 $glue/before-$2"
        cp "$work/before" "$glue/before-$2"
    fi
    redefine "$1" "$2" "$work/$2"
}

# Without a name, qconf would replace every quota.
redefine() { if [ "$1" = u ]; then qconf -Mu "$3"; else qconf -Mrqs "$3" "$2"; fi; }

quota() { printf '{\nname %s\nenabled TRUE\nlimit %s\n}\n' "$1" "$2" | define rqs "$1"; }

add_rules() {
    if [ -n "$group" ]; then
        # Grid Engine looks only at a user's primary group, so the other members go in by name.
        users=$(getent group "$group" | cut -d : -f 4)
        printf 'name gpu_users\ntype ACL\nfshare 0\noticket 0\nentries @%s\n' "$group${users:+,$users}" | define u gpu_users
        quota gpu_access "users !@gpu_users to $(echo "$counted" | sed 's/=/=0/g')"
        echo "When the members of $group change, run this again or use: qconf -au USER gpu_users"
    fi
    if [ -n "$gpus_per_user" ]; then
        quota gpus_per_user "users {*} to $(echo "$counted" | sed "s/=/=$gpus_per_user/g")"
    fi
    if [ -n "$cores_per_gpu" ]; then
        write_glue
        if [ -n "$(setting global binding_params)" ]; then sed -i s/^has_units=false/has_units=true/ "$glue/jsv"; fi
        cp "$glue/jsv" "$jsv"
        remember jsv "configure global jsv_url none && rm -f $jsv"
        configure global jsv_url "script:$jsv" || fail "qmaster runs $jsv. Copy it to the master's host, then run this again."
    fi
}

check_cluster() {
    qconf -sc >"$work/complexes" || fail "qconf fails here. Set SGE_ROOT and SGE_CELL, on an admin host."
    is_admin_host || fail "This is no admin host. Run the part for --cluster on one, and only that for --node here."
    for name in $(echo "$complexes" | awk '$2 == "INT" { print $1 }'); do
        kind=$(awk -v name="$name" '$1 == name { print $3 }' "$work/complexes")
        case $kind in
            '' | INT | RSMAP) ;;
            *) fail "The complex $name is a $kind, and gpu-hooks counts whole GPUs in it. Make it an INT first." ;;
        esac
    done
    has_group
    case $cores_per_gpu,$(setting global jsv_url) in
        ,* | *,none | *,NONE | *",script:$jsv") ;;
        *) fail "The cell has a JSV already. Leave out --cores-per-gpu, and add the rule in this script to it." ;;
    esac
}

apply_cluster() {
    add_complexes
    add_rules
    if [ "$parts" != cluster ]; then
        enrol_all "$member +chained=$(readlink "$glue/site-shepherd" || true)"
        return
    fi
    # Every host tries our sensor for a while. Where the node's part is missing, execd only logs that.
    part=survey
    add_sensor global
    for name in $(qconf -sconfl 2>/dev/null); do add_sensor "$name"; done
    seconds=$(seconds_to_report)
    echo "Waiting $seconds s, until each node has reported its GPUs."
    sleep "$seconds"
    all=$(members)
    take_back
    part=cluster
    enrol_all "$all"
    echo "Wired: $(echo "$all" | cut -d ' ' -f 1 | paste -sd ' ' - | grep . || echo 'no node yet'). Run this again after the node's part has run on more."
}

undo_cluster() {
    for part in survey cluster; do take_back; done
    if [ "$parts" != cluster ]; then undo_without_record; fi
    nudge_execds
}

# For a host that was wired before there was a record.
undo_without_record() {
    [ "$(own_setting "$host" shepherd_cmd)" = "$glue/shepherd" ] || return 0
    configure "$host" shepherd_cmd "$(readlink "$glue/site-shepherd" || true)"
    configure "$host" load_sensor "$(site_sensors "$(own_setting "$host" load_sensor)")"
}

check_site_files() { :; }

check_node() { :; }

apply_node() {
    if qconf -sconf >/dev/null 2>&1; then chain "$glue/shepherd" "$(setting "$host" shepherd_cmd)"; fi
    install_profile
    delegate sge_execd
    [ "$parts" = node ] && [ -n "$own" ] || return 0
    if is_admin_host && qconf -sc | grep -q '^gpus_status '; then
        enrol_all "$own"
    else
        echo "Now, or once all nodes have had this, run the cluster's part on the head node."
    fi
}

undo_node() {
    if [ -e "$glue/undo-node" ]; then take_back && nudge_execds; fi
    remove_profile
    undelegate
    echo "Remove $glue once the cluster's part is undone too, and execd has sent one more load report."
}
