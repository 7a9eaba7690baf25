# shellcheck shell=sh disable=SC2154

# Prints file $1 with our lines in it. Each line of `edits` that is for it is `FILE N - TEXT`, which
# comments out the site's line N, or `FILE N + TEXT`, which goes after that line. N is 0 for the end.
edited() {
    edits | sed -n "s|^$1 ||p" >"$work/edits" || exit
    site_lines "$1" >"$work/lines" || exit
    LC_ALL=C awk -v edits="$work/edits" '
        function add(n) { if (n in new) printf "# gpu-hooks begin\n%s# gpu-hooks end\n", new[n] }
        BEGIN {
            while ((getline <edits) > 0) {
                text = substr($0, length($1) + 4)
                if ($2 == "-") old[$1] = text; else new[$1] = new[$1] text "\n"
            }
        }
        NR in old { if ($0 != old[NR]) exit 1; delete old[NR]; printf "#gpu-hooks#" }
        { print; add(NR) }
        END { for (n in old) exit 1; add(0) }' "$work/lines" >"$work/unsealed" && add_checksums <"$work/unsealed"
}

# Only where no other node could start a job before it has the files.
take_effect() {
    # shellcheck disable=SC2012,SC2086
    set -- "$(ls -d $files 2>/dev/null | paste -sd ' ' -)"
    if [ -z "$needs_restart" ] && [ "$parts" != cluster ] && [ "$(sinfo --noheader --all --Node --format %N | sort -u | wc -l)" = 1 ]; then
        scontrol reconfigure
    elif [ -z "$needs_restart" ]; then
        echo "Copy $1 to every node, unless they fetch or share it. Then run: scontrol reconfigure"
    else
        echo "Copy $1 to every node, unless they fetch or share it. Then restart slurmctld and every slurmd."
    fi
}

check_site_files() {
    for file in ${files-}; do check_markers "$file"; done
}

check_cluster() {
    has_group
    for file in $files; do
        [ -w "$(dirname "$(readlink -f "$file")")" ] || fail "The directory of $file can't be written."
        edited "$file" >/dev/null || fail "$file has changed since this script was printed. Print it again."
    done
    [ -z "$gpus_per_user" ] || sacctmgr -nP show qos normal format=MaxTRESPerUser >"$work/cap" ||
        fail "--gpus-per-user needs accounting, and sacctmgr fails."
}

apply_cluster() {
    for file in $files; do
        edited "$file" >"$work/new" || exit
        [ -e "$file" ] || [ -s "$work/new" ] || continue
        [ -e "$file" ] || remember "$file" "[ -s $file ] || rm -f $file"
        replace_file "$file" "$work/new"
    done
    if [ -n "$gpus_per_user" ]; then
        before=$(tr , '\n' <"$work/cap" | sed -n 's|^gres/gpu=||p')
        remember cap "sacctmgr -i modify qos normal set MaxTRESPerUser=gres/gpu=${before:--1}"
        sacctmgr -i modify qos normal set MaxTRESPerUser=gres/gpu="$gpus_per_user"
        echo "The cap needs AccountingStorageTRES=gres/gpu and AccountingStorageEnforce=limits."
    fi
    advice
    echo "Every node, with GPUs or without, must have had the node's part, or have a copy of $glue."
    take_effect
}

undo_cluster() {
    needs_restart=
    for file in $files; do
        [ -e "$file" ] || continue
        if sed -n '/gpu-hooks begin/,/gpu-hooks end/p' "$file" | grep -q ^NodeName=; then needs_restart=yes; fi
        restore_lines "$file"
    done
    take_back
    take_effect
    echo "Resume by hand any node that sinfo -R shows as drained by gpu-hooks."
}

check_node() { :; }

apply_node() {
    chain_sites_scripts
    remove_profile
    # So that the cluster's part can learn of this node's GPUs.
    [ -z "$own" ] || $gpu_check setup slurm --node --announce ||
        echo "This node's GPUs will be reported once the cluster's part is in effect. Then run that again."
}

undo_node() {
    remove_profile
    [ ! -x "${gpu_check%% *}" ] || $gpu_check setup slurm --node --withdraw || true
    echo "Remove $glue once the cluster's part is undone too, and the jobs that are running have ended. It has the backups of your files."
    echo "Then run gpu-check release for each job in gpu-check status, to restore compute modes."
}
