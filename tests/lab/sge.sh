#!/bin/bash
# A private Grid Engine cell from Debian's packages, as Debian configures it, with no GPU set-up.
#   sge.sh DIR HOSTS EXECD_PARAMS [PREFIX]      PREFIX holds an Open Cluster Scheduler to use instead
# shellcheck source=tests/lab/common.sh
. "${0%/*}/common.sh"
prefix=${4:-}
# An emulated machine would do little else.
report_seconds=$([ -n "${LAB_UNDER_SYSTEMD-}" ] && echo 6 || echo 1)
share=/usr/share/gridengine
cd "$dir/lab"
mkdir -p "$SGE_ROOT/default/common" qmaster execd spooldb
mkdir -m 1777 tmp
for link in bin lib utilbin util; do ln -s "${prefix:-/var/lib/gridengine}/$link" "$SGE_ROOT/$link"; done
bootstrap=$SGE_ROOT/default/common/bootstrap
sed -e "s|^qmaster_spool_dir.*|qmaster_spool_dir $PWD/qmaster|" -e /^spooling_/d "$share/default-bootstrap" >"$bootstrap"
if [ -z "$prefix" ]; then
    programs=/usr/lib/gridengine resources=$share/util/resources
    spooling=(berkeleydb libspoolb "$PWD/spooldb")
else
    programs=$(echo "$prefix"/utilbin/*) resources=$prefix/util/resources
    spooling=(classic libspoolc "$SGE_ROOT/default/common;$PWD/qmaster")
    ln -s "$prefix"/bin/*/* "$dir/path/"
    sed -i -e "s#^binary_path.*#binary_path $prefix/bin#" -e "\$a reader_threads 2" "$bootstrap"
fi
printf 'spooling_method %s\nspooling_lib %s\nspooling_params %s\n' "${spooling[@]}" >>"$bootstrap"
echo node1 >"$SGE_ROOT/default/common/act_qmaster"
echo 'node1 localhost' >"$SGE_ROOT/default/common/host_aliases"
sed -e "s|^execd_spool_dir.*|execd_spool_dir $PWD/execd|" -e 's|^mailer.*|mailer /bin/true|' \
    -e 's|^administrator_mail.*|administrator_mail none|' -e 's|^loglevel.*|loglevel log_info|' \
    -e "s|^load_report_time.*|load_report_time 00:00:0$report_seconds|" -e 's|^login_shells.*|login_shells none|' \
    -e 's|^reporting_params.*|& accounting_flush_time=00:00:00|' \
    -e "s|^execd_params.*|execd_params $3|" "$share/default-configuration" >global
if [ -n "$prefix" ]; then
    sed -i -e '/^reprioritize/d' -e '/^$/d' -e 's/^\(jsv_url *\)none/\1NONE/' global
    printf '%s\n' 'max_advance_reservations 0' {mail_tag,gdi_request_limits,topology_file}' NONE' \
        'binding_params enabled=true,implicit=false,mode=default,default_unit=C,on_any_host=false,filter=NONE' >>global
fi
chown -R sgeadmin: "$SGE_ROOT/default" qmaster execd spooldb

admin() { setpriv --reuid sgeadmin --regid sgeadmin --clear-groups "$@"; }
admin "$programs/spoolinit" "${spooling[@]}" init
admin "$programs/spooldefaults" configuration "$PWD/global"
admin "$programs/spooldefaults" complexes "$resources/centry"
admin "$programs/spooldefaults" usersets "$resources/usersets"
admin "$programs/spooldefaults" managers sgeadmin
sge_qmaster </dev/null 3>&-
retry qconf -sh

qconf -ssconf | sed -e 's/^schedule_interval.*/schedule_interval 0:0:1/' -e 's/^flush_submit_sec.*/flush_submit_sec 1/' \
    -e 's/^flush_finish_sec.*/flush_finish_sec 1/' -e 's/^job_load_adjustments.*/job_load_adjustments NONE/' >scheduler
qconf -Msconf scheduler
qconf -as node1
# shellcheck disable=SC2016
for environment in 'smp $pe_slots FALSE' 'spread $round_robin TRUE'; do
    read -r name rule controls_slaves <<<"$environment"
    printf '%s\n' "pe_name $name" 'slots 999' 'user_lists NONE' 'xuser_lists NONE' 'start_proc_args NONE' \
        'stop_proc_args NONE' "allocation_rule $rule" "control_slaves $controls_slaves" 'job_is_first_task FALSE' \
        'urgency_slots min' 'accounting_summary FALSE' >pe
    if [ -z "$prefix" ]; then echo 'qsort_args NONE'; else printf '%s FALSE\n' ign_sreq_on_mhost {master,daemon}_forks_slaves; fi >>pe
    qconf -Ap pe
done
qconf -sq | sed -e 's/^qname.*/qname all.q/' -e "s/^hostlist.*/hostlist $(seq -s ' ' -f 'node%g' "$2")/" \
    -e 's/^slots.*/slots 16/' -e 's/^load_thresholds.*/load_thresholds NONE/' -e "s|^tmpdir.*|tmpdir $PWD/tmp|" \
    -e 's/^pe_list.*/pe_list smp spread/' -e 's|^shell  .*|shell /bin/sh|' >queue
qconf -Aq queue
sge_execd </dev/null 3>&-

if [ "$2" = 2 ]; then
    # qmaster knows a host by its source address, which on loopback is the address that it dials.
    qconf -ah node2
    ip addr add 127.0.1.2/32 dev lo
    printf '127.0.0.1 localhost\n127.0.1.2 node1\n127.0.1.22 node2\n' >hosts2
    mkdir node2
    cp -a "$dir"/{lib,state,etc} node2/
    # Its own, or its execd would remove the job's TMPDIR from under the first host.
    mkdir -m 1777 node2/tmp
    # shellcheck disable=SC2016
    unshare --uts --mount bash -ec 'hostname node2; mount --bind hosts2 /etc/hosts; mount --bind node2/tmp tmp
        for own in lib state etc; do mount --bind node2/$own "$0/$own"; done
        SGE_EXECD_PORT=6446 sge_execd; echo $$ >node2.pid; exec sleep infinity' "$dir" </dev/null 3>&- &
    retry test -s node2.pid
fi
all_up() { ! qselect -qs u; }
retry all_up
echo "$outer_pid" >&3
read -r _ || true
