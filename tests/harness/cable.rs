//! Network paths inside the guest that can fail.
//!
//! Traffic to the guest's own address never reaches an interface. A cable is two interfaces on a
//! switch, and routes that force packets through them although both ends are local.

use std::fs;

use crate::{MIB, NQN, Transport, lab, sh, wait_until};

/// One path from hosts to targets.
pub struct Cable {
    index: u8,
    transport: Transport,
}

impl Cable {
    /// One cable for RDMA and one for TCP.
    #[track_caller]
    pub fn pair() -> [Self; 2] {
        assert!(lab::is_guest());
        sh("modprobe -a veth bridge sch_netem sch_ingress cls_u32 act_gact
            echo 1 >/proc/sys/net/ipv4/conf/all/accept_local
            echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
            ip rule add pref 100 lookup local; ip rule del pref 0
            ip rule add pref 10 iif lo to 198.51.100.0/24 lookup 10
            ip rule add pref 11 iif lo to 198.51.100.0/24 unreachable");
        [0, 1].map(|index| Self::create(index, lab::TRANSPORTS[usize::from(index)]))
    }

    fn create(index: u8, transport: Transport) -> Self {
        let cable = Self { index, transport };
        cable.run(
            "ip -batch - <<END
             link add $switch up type bridge
             link add $near up mtu 9000 type veth peer name to_$near mtu 9000
             link add $far up mtu 9000 type veth peer name to_$far mtu 9000
             link set to_$near master $switch up
             link set to_$far master $switch up
             address add $host/30 dev $near
             address add $target/30 dev $far
             route add $target dev $near src $host table 10
             route add $host dev $far src $target table 10\nEND",
        );
        if transport == Transport::Rdma {
            // Soft-RoCE never revives queue pair 1, which makes all connections, once a send on it
            // has failed. So its packets always pass here, and a cut loses them at the switch.
            cable.run(
                "for it in $near $far; do
                     tc qdisc add dev $it clsact
                     filter=\"tc filter add dev $it egress protocol ip\"
                     $filter prio 1 u32 match u32 1 0xffffff at 32 action pass
                     rdma link add rxe_$it type rxe netdev $it
                 done",
            );
        }
        cable
    }

    /// Where a target should listen to be reached through it.
    pub fn address(&self) -> String {
        format!("{}://{}:4420", self.transport, self.ip(2))
    }

    /// Namespace 1 of [`NQN`] at that address.
    pub fn namespace(&self) -> String {
        format!("{}/{NQN}/1", self.address())
    }

    /// Breaks the path so that both ends can tell: TCP loses its carrier, and RDMA's sends fail.
    #[track_caller]
    pub fn cut(&self) {
        if self.transport == Transport::Tcp {
            return self.run("ip link set to_$near down; ip link set to_$far down");
        }
        self.run(
            "for it in $near $far; do
                 tc filter add dev $it egress protocol ip prio 2 u32 match u32 0 0 action drop
             done",
        );
        self.black_hole();
    }

    /// Loses every packet, with no sign of it at either end.
    #[track_caller]
    pub fn black_hole(&self) {
        self.run("for it in $near $far; do tc qdisc add dev to_$it root netem loss 100%; done");
    }

    /// Undoes [`Self::cut`] or [`Self::black_hole`].
    #[track_caller]
    pub fn restore(&self) {
        self.run(
            "for it in $near $far; do
                 tc filter del dev $it egress prio 2 2>/dev/null || true
                 tc qdisc del dev to_$it root 2>/dev/null || ip link set to_$it up
             done",
        );
    }

    /// How many bytes have gone through it to the target.
    pub fn carried(&self) -> usize {
        let counter = format!("/sys/class/net/far{}/statistics/rx_bytes", self.index);
        fs::read_to_string(counter).unwrap().trim().parse().unwrap()
    }

    /// Waits until it has carried more than keep-alives and connecting could account for.
    #[track_caller]
    pub fn wait_for_writes(&self) {
        let goal = self.carried() + MIB;
        wait_until(&format!("writes over {}", self.transport), || self.carried() >= goal);
    }

    fn ip(&self, end: u8) -> String {
        format!("198.51.100.{}", 4 * self.index + end)
    }

    #[track_caller]
    fn run(&self, script: &str) {
        let (index, host, target) = (self.index, self.ip(1), self.ip(2));
        let names = format!("near=near{index} far=far{index} switch=switch{index}");
        sh(format!("{names} host={host} target={target}\n{script}"));
    }
}
