# shellcheck shell=sh disable=SC2154
# shellcheck source=/dev/null
. "${PBS_CONF_FILE:-/etc/pbs.conf}"
priv=$PBS_HOME/mom_priv
sched=$PBS_HOME/sched_priv/sched_config

# "NAME COUNT" for each vnode of host $1, with its count of resource $2. The host's own comes first,
# and its name will do for $1.
vnodes() {
    mom=$(pbsnodes -v "$1" 2>/dev/null | sed -n 's/^ *Mom = //p')
    mom=${mom:-$1}
    pbsnodes -av | awk -v host="${mom%%[.,]*}" -v key="resources_available.$2" '
        /^[^ ]/ { name = $1; here = 0; count = "unset" }
        $1 == "Mom" { split($3, parts, "[.,]"); here = tolower(parts[1]) == tolower(host) }
        $1 == key { count = $3 }
        /^$/ && here { print name, count; here = 0 }'
}

# $1 is a line from `members`. Where the host's vnodes have a count, they keep it.
set_counts() {
    node=$(vnodes "${1%% *}" ncpus | sed -n '1s/ .*//p')
    for value in $(echo " ${1#* }" | sed "s/ ngpus=/ $count_name=/"); do
        if vnodes "$node" "${value%%=*}" | grep -q ' [1-9][0-9]*$'; then continue; fi
        qmgr -c "set node $node resources_available.$value" || return
        remember "$node $value" "qmgr -c 'unset node $node resources_available.${value%%=*}'"
    done
}

add_resources() {
    echo "$resources" | while read -r name definition; do
        if qmgr -c "list resource $name" >/dev/null 2>&1 </dev/null; then continue; fi
        remember_shared "resource $name" "qmgr -c 'delete resource $name'"
        qmgr -c "create resource $name $definition" </dev/null || qmgr -c "list resource $name" >/dev/null </dev/null
    done
    for name in $counted; do
        # The nodes will set these themselves.
        lacking=$(pbsnodes -av | awk -v key="resources_available.$name" '
            /^[^ ]/ { node = $1 } $1 == key { node = "" } /^$/ && node { print node; node = "" }' | paste -sd , -)
        [ -z "$lacking" ] || is_remembered "resource $name" ||
            remember_shared "counts of $name" "qmgr -c 'unset node $lacking resources_available.$name'"
        # A node may have lowered the site's own count when this is undone.
        counts=$(pbsnodes -av | awk -v key="resources_available.$name" '
            /^[^ ]/ { node = $1 } $1 == key { printf "set node %s %s=%s;", node, key, $3 }')
        [ -z "$counts" ] || is_remembered "resource $name" ||
            remember_shared "counts of $name, at first" "echo '$counts' | tr ';' '\\n' | qmgr"
        remember_shared "counts of $name, at first" true
        if [ ! -e "$sched" ]; then
            echo "On the scheduler's host, add $name to \"resources:\" in sched_config."
        elif ! grep -Eq "^resources:.*[\" ,]${name}[\" ,]" "$sched"; then
            remember_shared "scheduling $name" "edit_file $sched '/^resources:/s/, $name([\",])/\\1/'"
            edit_file "$sched" "s/^(resources:.*)\"/\1, $name\"/"
        fi
    done
}

# A suspended job keeps its cards, so PBS must not count them as free.
keep_gpus_on_suspend() {
    key=restrict_res_to_release_on_suspend
    before=$(qmgr -c "print server $key" | sed -n "s/^set server $key +*= //p")
    ours=$(echo "$resources" | cut -d ' ' -f 1)
    # The site may have seen to it, or this script on another node.
    if [ -n "$before" ] && ! echo "$before" | grep -qxF "$ours"; then return; fi
    if [ -n "$before" ]; then
        remember suspend "qmgr -c \"set server $key = '$(echo "$before" | paste -sd , -)'\""
    else
        remember suspend "qmgr -c 'unset server $key'"
    fi
    custom=$(qmgr -c 'list resource' | awk '/^Resource/ { name = $2 } $1 == "flag" && $3 ~ /[nfq]/ { print name }')
    # shellcheck disable=SC2086
    released=$(printf '%s\n' ${before:-ncpus mem vmem mpiprocs nodect $custom} | grep -vxF "$ours" | paste -sd , -)
    qmgr -c "set server $key = '${released:-ncpus}'"
}

is_servers_host() {
    server=$(qstat -Bf | sed -n 's/^ *server_host = \([^.]*\).*/\1/p')
    [ "${server:-${host%%.*}}" = "${host%%.*}" ]
}

has_other_epilogue_hook() {
    qmgr -c 'list hook' | awk '
        $1 == "Hook" { name = $2 } $1 == "enabled" { is_on[name] = $3 == "true" } /execjob_epilogue/ { has[name] = 1 }
        END { for (name in has) if (is_on[name] && name != "gpu_hooks") exit 0; exit 1 }'
}

import_hooks() {
    write_glue
    if [ "$count_name" != ngpus ]; then
        qmgr -c 'list hook gpu_hooks_submit' >/dev/null 2>&1 || qmgr -c 'create hook gpu_hooks_submit event=queuejob'
        qmgr -c "import hook gpu_hooks_submit application/x-python default $glue/submit.py"
        echo "pbs_cgroups has its devices off, and so rejects ngpus. Jobs that ask for that now ask for $count_name."
    else
        qmgr -c 'delete hook gpu_hooks_submit' 2>/dev/null || true
    fi
    [ -z "$classic" ] || return 0
    # Never set freq on a hook that has its script: OpenPBS 23.06 then runs it on the server
    # too, and spins once the hook is deleted.
    qmgr -c 'list hook gpu_hooks' >/dev/null 2>&1 ||
        qmgr -c "create hook gpu_hooks event='execjob_begin,execjob_launch,execjob_end,exechost_periodic',freq=30"
    # After pbs_cgroups, which has order 100, so that its choice of devices is there to adopt.
    qmgr -c "set hook gpu_hooks order=200,alarm=$time_limit"
    # Any hook for this event stops every node's classic epilogue, so ours is never the first.
    if ! qmgr -c 'list hook gpu_hooks' | grep -q execjob_epilogue; then
        if has_other_epilogue_hook; then
            remember 'epilogue event' true
            qmgr -c 'set hook gpu_hooks event+=execjob_epilogue'
        fi
    elif is_remembered 'epilogue event' && ! has_other_epilogue_hook; then
        qmgr -c 'set hook gpu_hooks event-=execjob_epilogue'
    fi
    qmgr -c "import hook gpu_hooks application/x-python default $glue/hook.py"
}

keep_for_group() {
    if ! qmgr -c 'list queue gpu' >/dev/null 2>&1; then
        remember_shared queue "qmgr -c 'delete queue gpu'"
        qmgr -c 'create queue gpu queue_type=execution,enabled=true,started=true' || qmgr -c 'list queue gpu' >/dev/null
    fi
    qmgr -c 'print queue gpu' | grep -q 'acl_group_enable = True' || remember_shared acl "qmgr -c 'unset queue gpu acl_group_enable'"
    qmgr -c 'set queue gpu acl_group_enable=true'
    has_access() { qmgr -c 'print queue gpu' | grep -q "acl_groups +*= $group\$"; }
    if ! has_access; then
        remember_shared "group $group" "qmgr -c 'set queue gpu acl_groups-=$group'"
        qmgr -c "set queue gpu acl_groups+=$group" || has_access
    fi
    if [ "$parts" = cluster ]; then
        seconds=$(qmgr -c 'list hook gpu_hooks' 2>/dev/null | awk '$1 == "freq" { print $3 + 10 }')
        echo "Waiting ${seconds:=0} s, until each node has reported its GPUs."
        sleep "$seconds"
    fi
    all=$(members)
    for name in $(echo "$all" | cut -d ' ' -f 1); do
        for vnode in $(vnodes "$name" ncpus | cut -d ' ' -f 1); do
            before=$(pbsnodes -v "$vnode" | sed -n 's/^ *queue = //p')
            [ "$before" != gpu ] || continue
            if [ -n "$before" ]; then back="set node $vnode queue=$before"; else back="unset node $vnode queue"; fi
            remember "$vnode queue" "qmgr -c '$back'"
            qmgr -c "set node $vnode queue=gpu"
        done
    done
}

cap_users() {
    key=max_run_res.$count_name
    before=$(qmgr -c 'print server' | sed -n "s/^set server $key +*= \"\(\[u:PBS_GENERIC=.*\]\)\"/\1/p")
    if [ -n "$before" ]; then back="+='$before'"; else back="-='[u:PBS_GENERIC]'"; fi
    remember cap "qmgr -c \"set server $key$back\""
    qmgr -c "set server $key+='[u:PBS_GENERIC=$gpus_per_user]'"
}

check_cluster() {
    qstat -Bf >/dev/null || fail "The server can't be asked from here."
    [ "$parts" != cluster ] || is_servers_host || fail "Only root on the server's host can import hooks. Run this there."
    [ "$parts" = cluster ] || [ -n "$(vnodes "$host" ncpus)" ] || fail "No node of the server's has $host as its Mom."
    has_group
}

apply_cluster() {
    add_resources
    [ "$parts" = cluster ] || set_counts "$member"
    keep_gpus_on_suspend
    if is_servers_host; then
        import_hooks
    elif [ -z "$classic" ]; then
        echo "Only root on the server's host can import hooks. Run there: gpu-check setup pbs --cluster | sh"
    fi
    if [ -n "$group" ]; then keep_for_group; fi
    if [ -n "$gpus_per_user" ]; then cap_users; fi
    reread pbs_sched "$PBS_HOME/sched_priv/sched.lock"
}

undo_cluster() {
    is_servers_host || echo "The hooks stay until the cluster's part is undone on the server's host."
    for name in gpu_hooks gpu_hooks_submit; do qmgr -c "delete hook $name" 2>/dev/null || true; done
    take_back
    reread pbs_sched "$PBS_HOME/sched_priv/sched.lock"
}

# Beside the hook, the classic epilogue is there to give a job its summary.
classic_scripts() { if [ -n "$classic" ]; then echo prologue epilogue; elif [ -d "$priv" ]; then echo epilogue; fi; }

check_site_files() {
    [ "$parts" != cluster ] || return 0
    check_markers "$priv/config"
    for script in prologue epilogue; do check_script "$priv/$script"; done
}

check_node() {
    [ -z "$classic" ] || [ -d "$priv" ] || fail "There is no $priv. Start pbs_mom once, so that it is made."
    for script in $(classic_scripts); do can_keep "$priv/$script"; done
}

apply_node() {
    if [ -n "$classic" ]; then install_profile; else remove_profile; fi
    delegate pbs_mom
    if [ ! -d "$priv" ]; then
        echo "There is no $priv yet. For jobs to get their summary, run this again once pbs_mom has started."
        return
    fi
    for script in $(classic_scripts); do
        keep "$priv/$script"
        install_script "$glue/$script" "$priv/$script"
    done
    mirror "$priv"
    alarm=$(site_lines "$priv/config" | sed -n 's/^[$]prologalarm *//p')
    [ "${alarm:=30}" -ge "$time_limit" ] || alarm=$time_limit
    replace_lines "$priv/config" '[$]prologalarm' "\$prologalarm $alarm"
    reread pbs_mom "$priv/mom.lock"
    [ -z "$classic" ] || [ "$parts" != node ] || [ -z "$own" ] || set_counts "$own" 2>/dev/null ||
        echo "With no hook, a node can't report its GPUs. Have a manager set these for $own"
}

undo_node() {
    take_back
    for script in prologue epilogue; do give_back "$priv/$script"; done
    [ ! -e "$priv/config" ] || restore_lines "$priv/config"
    remove_profile
    undelegate
    echo "Remove $glue once you no longer need the backups in it."
}
