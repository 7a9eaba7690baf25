# shellcheck shell=sh disable=SC2154,SC2016
# Our lines in a file of the site's lie between two markers, and the first marker has their checksum.
# White space does not count, since editors change it.
MARKER_FUNCTIONS='
    BEGIN { for (code = 33; code < 256; code++) byte[sprintf("%c", code)] = code }
    function is_marker(word) { return tolower($0) ~ "^[ \t]*#[ \t]*gpu-hooks[ \t]+" word "([ \t]+[0-9]+)?[ \t\r]*$" }
    function add_to_checksum(sum, position, character) {
        for (position = 1; position <= length($0); position++) {
            character = substr($0, position, 1)
            if (character in byte) sum = (sum * 257 + byte[character]) % 999999937
        }
        return sum
    }'

# Prints file $1 as the site wrote it. Fails if that could leave out a line of the site's.
site_lines() {
    [ -e "$1" ] || return 0
    LC_ALL=C awk "$MARKER_FUNCTIONS"'
        function stop(number, problem) {
            printf "%s, line %d: %s. Nothing was changed.\n", FILENAME, number, problem >"/dev/stderr"
            print "Delete the gpu-hooks markers there with our lines between them, keep your own lines, and try again." >"/dev/stderr"
            has_failed = 1
            exit 1
        }
        # A snippet and release 0.2.0 have no checksum, so their lines must look like ours.
        function is_our_setting(line) {
            line = tolower($0)
            sub(/^[ \t]+/, "", line)
            return line ~ /^(\r?$|# setup writes|[$](job_starter|node_check_script|prologalarm) |partitionname=gpu )/ ||
                line ~ /^((task)?prolog|epilog|healthcheck(program|interval)|(prolog|epilog)+timeout|grestypes)=/ ||
                (line ~ /^nodename=/ && (follows_site_line || line ~ / (name=gpu|autodetect=nvml)/))
        }
        is_marker("begin") {
            if (begin) stop(begin, "this marker has no end marker")
            begin = NR; sum = 0; expected = $0
            gsub(/[^0-9]/, "", expected)
            next
        }
        is_marker("end") {
            if (!begin) stop(NR, "this marker has no begin marker")
            if (expected != "" && expected + 0 != sum) stop(begin, "the lines after this marker have been edited")
            begin = 0
            next
        }
        begin {
            sum = add_to_checksum(sum)
            if (expected == "" && !is_our_setting()) stop(NR, "this line lies between our markers, and is not ours")
            next
        }
        { follows_site_line = sub(/^[ \t]*#[ \t]*gpu-hooks[ \t]*#/, ""); print }
        END { if (begin && !has_failed) stop(begin, "this marker has no end marker") }' "$1"
}

# Copies standard input, and adds the checksum to each begin marker.
add_checksums() {
    LC_ALL=C awk "$MARKER_FUNCTIONS"'
        is_marker("begin") { is_ours = 1; sum = 0; block = ""; next }
        is_marker("end") { printf "# gpu-hooks begin %d\n%s", sum, block; is_ours = 0 }
        is_ours { sum = add_to_checksum(sum); block = block $0 "\n"; next }
        { print }'
}

# Gives the site's file $1 the contents of file $2, by rename, and keeps a backup. After any failure,
# such as a full disk, $1 is as it was.
replace_file() {
    ! cmp -s "$2" "$1" || return 0
    target=$(readlink -f "$1")
    draft=$(mktemp "${target%/*}/.gpu-hooks.XXXXXX") || fail "Cannot write beside $target, which is unchanged."
    if { if [ -e "$target" ]; then back_up_file "$target" && cp -a "$target" "$draft"; else chmod 644 "$draft"; fi; } &&
        dd if="$2" of="$draft" conv=fsync status=none && mv -f "$draft" "$target"; then
        return 0
    fi
    rm -f "$draft"
    fail "Cannot replace $target, which is unchanged."
}

back_up_file() {
    mkdir -p "$glue/backups" &&
        backup=$(mktemp "$glue/backups/${1##*/}.$(date +%Y%m%dT%H%M%S).XXX") &&
        cp -p "$1" "$backup"
}

check_markers() { site_lines "$1" >/dev/null || exit; }

# Takes our lines out of file $1, and uncomments the site's.
restore_lines() {
    site_lines "$1" >"$work/lines" || exit
    if sed 's/#.*//' "$work/lines" | grep -nF "$glue/" >&2; then
        fail "Those lines of $1 run gpu-hooks, and have no markers around them. Replace them with your own, which may be in $glue/backups, and undo again."
    fi
    replace_file "$1" "$work/lines"
}

# Comments out the site's lines in file $1 that match $2, and makes $3 our lines.
replace_lines() {
    site_lines "$1" >"$work/lines" &&
        LC_ALL=C sed -E -e "s/^[[:space:]]*($2)/#gpu-hooks#&/I" "$work/lines" >"$work/new" &&
        printf '# gpu-hooks begin\n%s\n# gpu-hooks end\n' "$3" | add_checksums >>"$work/new" || exit
    replace_file "$1" "$work/new"
}

# Applies the sed script $2 to the site's file $1.
edit_file() {
    LC_ALL=C sed -E "$2" "$1" >"$work/new" || exit
    replace_file "$1" "$work/new"
}

# Installs our script $1 as $2, a path that the site may edit. One without a checksum is from 0.2.0.
install_script() {
    back_up_unverified_script "$2"
    { cat "$1" && echo "# Put your own lines in $(site_of "$2"). Checksum: $(cksum <"$1")"; } | put 500 "$2"
}

back_up_unverified_script() {
    ! is_ours "$1" || grep -q '^# .* Checksum: ' "$1" || back_up_file "$1" || fail "Cannot back up $1."
}

# Stops if the site has edited our script $1.
check_script() {
    is_ours "$1" || return 0
    expected=$(sed -n 's/^# .* Checksum: //p' "$1")
    [ -z "$expected" ] || [ "$expected" = "$(sed '/^# .* Checksum: /d' "$1" | cksum)" ] ||
        fail "$1 has been edited. Nothing was changed. Move your lines to $(site_of "$1"), delete $1, and try again."
}
