#!/bin/sh
# export_once.sh REPOSITORY boxsieve export ...
# Runs that export into REPOSITORY, unless another replica has. Its neighbours are the repositories of other rollouts.
set -eu
repository=$1
shift
rollouts=$(dirname "$repository")
kept=5

mkdir -p "$repository"
[ -e "$repository.used" ] || {
    exec 9>"$rollouts/lock"
    flock 9
}
if [ ! -e "$repository.used" ]; then
    # Revisions go on counting from the last rollout's: clients key their labels by the number.
    [ ! -e "$rollouts/boxsieve.json" ] || cp "$rollouts/boxsieve.json" "$repository/"
    "$@" --out "$repository"
    cp "$repository/boxsieve.json" "$rollouts/"
    ls -t "$rollouts"/*.used 2>/dev/null | tail -n "+$kept" | while read -r used; do
        rm -rf "$used" "${used%.used}" "${used%.used}.lock"
    done
fi
touch "$repository.used"
