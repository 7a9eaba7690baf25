# shellcheck shell=sh disable=SC2154
priv=$home/mom_priv
scripts='prologue prologue.parallel epilogue epilogue.parallel'

setting() {
    site_lines "$priv/config" | sed -n "s/^[[:space:]]*[$]$1[[:space:]]\{1,\}//Ip" | tail -n 1
}

# $1 are lines from `members`. A Torque that was built with NVML has the counts already.
set_counts() {
    echo "$1" | while read -r name count _; do
        if [ -z "$name" ] || pbsnodes "$name" | grep -q '^ *gpus = [1-9]'; then continue; fi
        qmgr -c "set node $name $count" </dev/null || return
        remember "$name gpus" "echo 'Torque keeps $count for $name until the server restarts with a nodes file that lacks it.'"
        echo "Add $count to the line for $name in the server's nodes file, or a restart forgets it."
    done
}

check_cluster() {
    qstat -Bf >"$work/server" || fail "The server can't be asked from here."
    has_group
}

apply_cluster() {
    # Or pbs_sched would delete the jobs that only a node which we have taken down could run.
    # It also runs jobs on no more nodes than that, counting a node once for each job on it.
    if ! grep -q resources_available.nodect "$work/server"; then
        qmgr -c 'set server resources_available.nodect = 1000000'
        remember_shared nodect "qmgr -c 'unset server resources_available.nodect'"
    fi
    if [ -n "$group" ]; then
        if ! qmgr -c 'list queue gpu' >/dev/null 2>&1; then
            remember_shared queue "qmgr -c 'delete queue gpu'"
            qmgr -c 'create queue gpu queue_type=execution,enabled=true,started=true' || qmgr -c 'list queue gpu' >/dev/null
        fi
        for rule in acl_group_enable acl_group_sloppy; do
            qmgr -c 'print queue gpu' | grep -q "$rule = True" || remember_shared $rule "qmgr -c 'unset queue gpu $rule'"
            qmgr -c "set queue gpu $rule=true"
        done
        has_access() { qmgr -c 'print queue gpu' | grep -q "acl_groups +*= $group\$"; }
        if ! has_access; then
            remember_shared "group $group" "qmgr -c 'set queue gpu acl_groups-=$group'"
            qmgr -c "set queue gpu acl_groups+=$group" || has_access
        fi
        echo "Queue gpu is for group $group. Have the scheduler keep the other queues off the GPU nodes."
    fi
    all=$(members)
    set_counts "$all"
    [ -n "$all" ] || echo "No node has reported its GPUs yet. If pbsnodes lacks their counts, run this again a minute after the node's part."
}

undo_cluster() { take_back; }

check_site_files() {
    [ "$parts" != cluster ] || return 0
    check_markers "$priv/config"
    for script in $scripts; do check_script "$priv/$script"; done
}

check_node() {
    [ -d "$priv" ] || fail "There is no $priv. Name Torque's home with --torque-home."
    for script in $scripts; do can_keep "$priv/$script"; done
}

apply_node() {
    chain "$glue/job-starter" "$(setting job_starter | sed 's/[[:space:]]*$//; /[[:space:]]/s/$/ "$@"/')"
    chain "$glue/node-check" "$(setting node_check_script | sed 's/[[:space:]]*$//')"
    for script in $scripts; do
        keep "$priv/$script"
        install_script "$glue/${script%.parallel}" "$priv/$script"
    done
    mirror "$priv"
    alarm=$(setting prologalarm)
    [ "${alarm:=300}" -ge "$time_limit" ] || alarm=$time_limit
    replace_lines "$priv/config" '[$](job_starter|node_check_script|prologalarm)[[:space:]]' "\$job_starter $glue/job-starter
\$node_check_script $glue/node-check
\$prologalarm $alarm"
    install_profile
    delegate pbs_mom
    # After a HUP, pbs_mom has no host name and no copy command, and so delivers no output.
    echo "Restart pbs_mom now, so that it reads $priv/config. Running jobs survive, but can start no more tasks. Do not send it a HUP."
    [ "$parts" != node ] || set_counts "$own" 2>/dev/null ||
        echo "In a minute, or once all nodes have had this, run the cluster's part on the head node."
}

undo_node() {
    take_back
    restore_lines "$priv/config"
    for script in $scripts; do give_back "$priv/$script"; done
    remove_profile
    undelegate
    echo "Restart pbs_mom. Then, to take any card out of prohibited mode, run: $gpu_check init"
    echo "Remove $glue once you no longer need the backups in it."
}
