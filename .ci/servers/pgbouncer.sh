#!/usr/bin/env bash
# Runs a command with TURNKEEP_TEST_POSTGRES pointing through PgBouncer, in transaction mode.
#   pgbouncer.sh COMMAND...
set -euo pipefail

[[ $TURNKEEP_TEST_POSTGRES =~ ^postgresql://([^:]+):([^@]+)@([^:]+):([0-9]+)/(.+)$ ]]
read -r _ user password host port database <<<"${BASH_REMATCH[*]}"
pooled=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
folder=$(mktemp -d)
trap 'kill $!; rm -rf "$folder"' EXIT

echo "\"$user\" \"$password\"" >"$folder/users"
cat >"$folder/pgbouncer.ini" <<END
[databases]
$database = host=$host port=$port
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = $pooled
unix_socket_dir =
pool_mode = transaction
; So that one client's transactions land on different connections.
server_round_robin = 1
; Each test has a role, and so a pool, of its own.
server_idle_timeout = 1
max_client_conn = 500
auth_type = scram-sha-256
auth_file = $folder/users
auth_user = $user
END

# It refuses to run as root.
as_owner=()
((UID)) || { chown -R nobody "$folder" && as_owner=(-u nobody); }
PATH=$PATH:/usr/sbin pgbouncer -q "${as_owner[@]}" "$folder/pgbouncer.ini" &
until (: <"/dev/tcp/127.0.0.1/$pooled") 2>/dev/null; do kill -0 $! && sleep 0.05 || exit; done

TURNKEEP_TEST_POSTGRES=postgresql://$user:$password@127.0.0.1:$pooled/$database \
  TURNKEEP_TEST_POOLED=1 "$@"
