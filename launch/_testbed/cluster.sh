# Usage: bash cluster.sh RATE,RATE,... RACKS RACK_RATE COMMAND [ARG...]
#
# There is a RATE for each host. With one rack, RACK_RATE is not used.
#
# Builds the cluster that this package's docstring describes and runs COMMAND on host0. It must be
# process 1 of fresh network, mount and PID namespaces, so that everything ends when COMMAND does.
set -euo pipefail

if [[ $$ != 1 ]]; then
    echo "cluster.sh changes mounts and links, so it runs only under testbed_command()." >&2
    exit 2
fi

IFS=, read -ra rates <<<"$1"
hosts=${#rates[@]} racks=$2 rack_rate=$3
shift 3

mount -t tmpfs tmpfs /run
state=/run/testbed
mkdir -p $state/bin $state/tmp
echo 1 >$state/switch
export PATH=$state/bin:$PATH
# MPI names its temporary folders by host name and process id, which all clusters have in common.
export TMPDIR=$state/tmp

# Stands in for ssh: $state/NAME holds the id of a process that lives on the host called NAME.
cat >$state/bin/ssh <<SSH
#!/bin/bash
host=
while [[ \$1 == -* || (-z \$host && \$# -gt 0) ]]; do
    case \$1 in
        -[opliF]) shift ;;
        -*) ;;
        *) host=\${1#*@} ;;
    esac
    shift
done
[[ -f $state/\$host ]] || { echo "ssh: Could not resolve hostname \$host" >&2; exit 255; }
exec nsenter -t "\$(<$state/\$host)" --net --uts --mount --wd=/ \\
    env -i HOME=$(printf %q "${HOME:-/}") PATH=$(printf %q "$PATH") TMPDIR=$TMPDIR bash -c "\$*"
SSH

# Usage: set-rate NUMBER RATE. Limits that host's link in both directions, from anywhere.
limit="root tbf burst 128kb latency 50ms rate"
cat >$state/bin/set-rate <<SET_RATE
#!/bin/bash -e
nsenter -t "\$(<$state/host\$1)" --net tc qdisc replace dev eth0 $limit "\$2"
nsenter -t 1 --net tc qdisc replace dev "p\$1" $limit "\$2"
SET_RATE

# Usage: set-link NUMBER up|down. The switch drops the packets, so the host keeps its carrier and
# its routes, and learns nothing.
cat >$state/bin/set-link <<SET_LINK
#!/bin/bash -e
[[ \$2 == up ]] && port=forwarding || port=disabled
exec nsenter -t 1 --net bridge link set dev "p\$1" state \$port
SET_LINK

# Usage: set-path NUMBER NUMBER up|down. Each sends the other's packets to an address that is
# nobody's. Unlike a packet filter, this needs no kernel module.
cat >$state/bin/set-path <<SET_PATH
#!/bin/bash -e
ends=("\$(<$state/host\$1)" "\$(<$state/host\$2)") peers=("\$2" "\$1")
for i in 0 1; do
    on=(nsenter -t "\${ends[i]}" --net) entry=(10.77.0.\$((peers[i] + 1)) dev eth0)
    "\${on[@]}" ip neighbour replace "\${entry[@]}" lladdr 02:00:00:00:00:00 nud permanent
    [[ \$3 == down ]] || "\${on[@]}" ip neighbour delete "\${entry[@]}"
done
SET_PATH

# Usage: on-host NUMBER FOLDER COMMAND [ARG...]. Unlike ssh, it keeps the environment.
cat >$state/bin/on-host <<ON_HOST
#!/bin/bash -e
export PATH=$state/bin:\$PATH TMPDIR=$TMPDIR
exec nsenter -t "\$(<$state/host\$1)" --net --uts --mount --wd="\$2" "\${@:3}"
ON_HOST
chmod +x $state/bin/*

echo "127.0.0.1 localhost" >$state/hosts
for ((i = 0; i < hosts; i++)); do echo "10.77.0.$((i + 1)) host$i"; done >>$state/hosts
mount --bind $state/hosts /etc/hosts
ip link set lo up
for ((i = 0; i < racks; i++)); do ip link add br$i up type bridge; done
if ((racks > 1)); then
    ip link add spine up type bridge
    for ((i = 0; i < racks; i++)); do
        ip link add uplink$i up master br$i type veth peer downlink$i
        ip link set downlink$i up master spine
        for end in uplink$i downlink$i; do tc qdisc add dev $end $limit "$rack_rate"; done
    done
fi

for ((i = 0; i < hosts; i++)); do
    unshare --net --uts --mount sh -ec \
        "hostname host$i; mount -t tmpfs tmpfs /dev/shm; echo \$\$ >$state/host$i; exec sleep infinity" &
    until [[ -s $state/host$i ]]; do
        kill -0 $! 2>/dev/null || { echo "could not create host$i" >&2; exit 1; }
        sleep 0.01
    done
    cp $state/host$i $state/10.77.0.$((i + 1))
    ip link add p$i up master br$((i % racks)) type veth peer eth0 netns "$(<$state/host$i)"
    set-rate $i "${rates[i]}"
    ssh host$i "set -e; ip link set lo up; ip addr add 10.77.0.$((i + 1))/24 dev eth0
                ip link set eth0 up"
done

nsenter -t "$(<$state/host0)" --net --uts --mount --wd="$PWD" "$@"
