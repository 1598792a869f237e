//! Chooses among a machine's IP interfaces as NCCL's Socket transport does.

use core::net::IpAddr;

use crate::base::filter::selects;

/// The speed in Mb/s that NCCL assumes for an interface that states none.
const ASSUMED_SPEED: u32 = 10_000;

/// One address of a running interface.
#[derive(Clone, Copy, Debug)]
pub struct InterfaceAddress<'a> {
    pub interface: &'a str,
    pub ip: IpAddr,
    /// The bits that the addresses of its subnet share.
    pub prefix: u8,
}

/// NCCL's settings.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wishes<'a> {
    /// `NCCL_SOCKET_IFNAME`.
    pub names: &'a str,
    /// `NCCL_SOCKET_FAMILY`.
    pub family: &'a str,
    /// The address in `NCCL_COMM_ID`.
    pub root: Option<IpAddr>,
}

#[derive(Clone, Copy)]
enum Rule<'a> {
    Names(&'a str),
    SubnetOf(Option<IpAddr>),
}

impl InterfaceAddress<'_> {
    fn follows(&self, rule: Rule) -> bool {
        let shared_bits = match (rule, self.ip) {
            (Rule::Names(list), _) => return selects(list, self.interface, None),
            (Rule::SubnetOf(Some(IpAddr::V4(root))), IpAddr::V4(ip)) => {
                (root.to_bits() ^ ip.to_bits()).leading_zeros()
            }
            (Rule::SubnetOf(Some(IpAddr::V6(root))), IpAddr::V6(ip)) => {
                (root.to_bits() ^ ip.to_bits()).leading_zeros()
            }
            (Rule::SubnetOf(_), _) => return false,
        };
        shared_bits >= self.prefix.into()
    }

    /// Every container's end of a veth pair has such an address on its host, and leads to no other machine.
    fn is_link_local(&self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }
}

/// The first address of each chosen interface. `all` is in the kernel's order, which is kept.
pub fn choose<'a>(
    all: &'a [InterfaceAddress<'a>],
    wishes: Wishes<'a>,
) -> impl Iterator<Item = &'a InterfaceAddress<'a>> {
    let unasked = [
        Rule::Names("ib"),
        Rule::SubnetOf(wishes.root),
        Rule::Names("^docker,lo,virbr"),
        Rule::Names("docker"),
        Rule::Names("lo"),
        Rule::Names("virbr"),
    ];
    let rules = if wishes.names.trim().is_empty() { &unasked[..] } else { &[Rule::Names(wishes.names)] };
    let passes = move |address: &InterfaceAddress, (rule, is_link_local): (Rule, bool)| {
        let shunned_family = if address.ip.is_ipv4() { "AF_INET6" } else { "AF_INET" };
        wishes.family.trim() != shunned_family
            && address.is_link_local() == is_link_local
            && address.follows(rule)
    };
    // Within one rule, link-local addresses count only where there is no other.
    let mut tests = rules.iter().flat_map(|&rule| [(rule, false), (rule, true)]);
    let test = tests.find(|&test| all.iter().any(|address| passes(address, test)));
    let is_chosen = move |address: &InterfaceAddress| test.is_some_and(|test| passes(address, test));
    all.iter().enumerate().filter_map(move |(index, address)| {
        let is_first =
            !all[..index].iter().any(|earlier| earlier.interface == address.interface && is_chosen(earlier));
        (is_chosen(address) && is_first).then_some(address)
    })
}

/// What lies beneath an interface, from the least likely to lead to other machines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Medium {
    /// A bridge with no card beneath it, or a tunnel.
    Overlay,
    /// Anything else without a card, such as a container's interface.
    Virtual,
    /// A card, or a bond, VLAN or bridge on top of one.
    Card,
}

/// What the system says about a chosen interface.
#[derive(Clone, Copy, Debug)]
pub struct InterfaceTraits {
    pub medium: Medium,
    /// In Mb/s.
    pub speed: Option<u32>,
}

impl InterfaceTraits {
    /// The speed to report for one of `all`: Socket's, except that nothing is faster than a card which is not one itself.
    ///
    /// `None` for a lone interface whose speed no card vouches for. It outranks nothing, and the 10 Gb/s that a container's
    /// claims would halve NCCL's channels between containers on one machine.
    pub fn speed_among(self, all: &[Self]) -> Option<u32> {
        if all.len() == 1 {
            return self.speed.filter(|_| self.medium == Medium::Card);
        }
        let cards = all.iter().filter(|other| other.medium == Medium::Card && self.medium != Medium::Card);
        cards.chain([&self]).map(|traits| traits.speed.unwrap_or(ASSUMED_SPEED)).min()
    }
}

/// The positions of the best interfaces, for a program that has no NCCL to choose for it.
pub fn best(all: &[InterfaceTraits]) -> impl Iterator<Item = usize> {
    let merit = |traits: &InterfaceTraits| (traits.medium, traits.speed.unwrap_or(ASSUMED_SPEED));
    let greatest = all.iter().map(merit).max();
    (0..all.len()).filter(move |&index| Some(merit(&all[index])) == greatest)
}

#[cfg(test)]
mod tests {
    use super::Medium::{Card, Overlay, Virtual};
    use super::*;

    const MACHINE: [(&str, &str, u8); 9] = [
        ("lo", "127.0.0.1", 8),
        ("eth1", "10.1.0.7", 24),
        ("eth1", "10.2.0.7", 24),
        ("docker0", "172.17.0.1", 16),
        ("eth0", "10.0.0.7", 24),
        ("virbr0", "192.168.122.1", 24),
        ("eth0", "fd00::7", 64),
        ("eth0", "fe80::7", 64),
        ("veth9", "fe80::9", 64),
    ];

    fn chosen(without: &str, wishes: Wishes) -> String {
        let present = MACHINE.iter().filter(|(name, ..)| !without.split(' ').any(|gone| gone == *name));
        let all: Vec<_> = present
            .map(|&(interface, ip, prefix)| InterfaceAddress { interface, ip: ip.parse().unwrap(), prefix })
            .collect();
        choose(&all, wishes).map(|address| address.ip.to_string()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn unasked_the_rules_are_tried_in_nccls_order() {
        let unasked = |without| chosen(without, Wishes::default());
        assert_eq!(unasked(""), "10.1.0.7 10.0.0.7");
        assert_eq!(unasked("eth0 eth1"), "fe80::9");
        assert_eq!(unasked("eth0 eth1 veth9"), "172.17.0.1");
        assert_eq!(unasked("eth0 eth1 veth9 docker0"), "127.0.0.1");
        assert_eq!(unasked("eth0 eth1 veth9 docker0 lo"), "192.168.122.1");
    }

    #[test]
    fn each_setting_narrows_the_choice() {
        let near = |root: &str| chosen("", Wishes { root: root.parse().ok(), ..Wishes::default() });
        assert_eq!(
            ["10.2.0.200", "fd00::1", "10.9.0.1"].map(near),
            ["10.2.0.7", "fd00::7", "10.1.0.7 10.0.0.7"]
        );
        assert_eq!(chosen("", Wishes { family: "AF_INET6", ..Wishes::default() }), "fd00::7");
        let named = |names| chosen("", Wishes { names, root: "10.2.0.1".parse().ok(), family: "" });
        assert_eq!(["eth0,lo", "veth", "wlan"].map(named), ["127.0.0.1 10.0.0.7", "fe80::9", ""]);
    }

    #[test]
    fn no_bridge_or_tunnel_outranks_a_card() {
        let of = |medium, speed| InterfaceTraits { medium, speed };
        let all =
            [of(Overlay, Some(10_000)), of(Card, Some(1000)), of(Virtual, None), of(Card, Some(25_000))];
        assert_eq!(all.map(|one| one.speed_among(&all)), [1000, 1000, 1000, 25_000].map(Some));
        assert_eq!(all.map(|one| one.speed_among(&[one])), [None, Some(1000), None, Some(25_000)]);
        assert!(best(&all).eq([3]) && best(&all[..3]).eq([1]));
        assert!(best(&[all[0], all[2], all[2]]).eq([1, 2]));
    }
}
