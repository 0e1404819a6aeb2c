#!/usr/bin/env bash
# A throwaway PostgreSQL server on loopback. Uses the installed one, or gets it from conda-forge.
#   postgres.sh up        starts it if need be, and prints its URL
#   postgres.sh restart   kills it without a shutdown, and starts it again on the same port
#   postgres.sh down      stops it and removes its data
# POSTGRES_FOLDER  where everything is written (default: a folder under /tmp)
set -euo pipefail

folder=$(realpath -m "${POSTGRES_FOLDER:-/tmp/turnkeep-postgres-$UID}")
data=$folder/data

die() { echo "postgres.sh: $*" >&2; exit 1; }
[[ ${1:-} =~ ^(up|restart|down)$ ]] || die "usage: postgres.sh up|restart|down"
[[ $1 == up || -d $data ]] || { [[ $1 == down ]] && exit; die "no server is up in $folder"; }
mkdir -p "$folder" && cd "$folder"

bin=$(printf '%s\n' /usr/lib/postgresql/*/bin | sort -V | tail -n 1)
if [[ ! -x $bin/initdb ]]; then
  bin=$folder/install/bin
  if [[ ! -x $bin/initdb ]]; then
    command -v micromamba >/dev/null || die "install PostgreSQL, or micromamba to fetch it"
    HOME=$folder/home MAMBA_ROOT_PREFIX=$folder/mamba \
      micromamba create -q -y -p "$folder/install" --override-channels -c conda-forge postgresql >&2
  fi
fi

# The server refuses to run as root.
as_owner=()
((UID)) || as_owner=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups)
control() { "${as_owner[@]}" "$bin/pg_ctl" -D "$data" -s -w "$@" >&2; }
is_running() { control status 2>/dev/null; }

if [[ $1 != up ]] && is_running; then control stop -m immediate; fi
if [[ $1 == down ]]; then rm -rf "$data" url; exit; fi

if [[ ! -f url ]]; then
  rm -rf "$data" && mkdir -m 700 "$data"
  ((UID)) || chown nobody "$data"
  password=$(od -An -N12 -tx1 /dev/urandom | tr -d ' ')
  port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  echo "$password" >password && chmod 644 password
  "${as_owner[@]}" "$bin/initdb" -D "$data" -U turnkeep -A scram-sha-256 --pwfile password \
    -E UTF8 --locale C --no-sync >/dev/null
  rm password
  printf '%s\n' "listen_addresses = '127.0.0.1'" "port = $port" "unix_socket_directories = ''" \
    "max_connections = 200" >>"$data/postgresql.conf"
  (umask 077 && echo "postgresql://turnkeep:$password@127.0.0.1:$port/postgres" >url)
fi
is_running || control start -l "$data/log" </dev/null || { tail "$data/log" >&2; exit 1; }
cat url
