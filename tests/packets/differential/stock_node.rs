//! What a real node has and the lab's lack: stock kernel settings, and a network plugin's rules.

use sluice_lab::addresses::PODS;
use sluice_lab::{Family, Host, Lab};

pub(super) fn use_stock_sysctls(lab: &Lab) {
    lab.nodes.iter().for_each(|node| node.use_stock_sysctls());
    // It stands for a router, which a redirect does not lead past the node.
    let settings = ["ipv4/conf/all/accept_redirects", "ipv4/conf/eth0/accept_redirects"];
    lab.client.netns().sysctl(&settings.map(|name| (name, "0")));
}

/// Like kindnet, the plugin masquerades the pods' outside traffic ahead of the proxy. Like Calico, it
/// drops invalid packets, and forwards only those that still have its bit of the mark.
pub(super) fn add_cni_rules(node: &Host) {
    for family in Family::ALL {
        let (ip, pods) = (family.pick("ip", "ip6"), PODS.net(family));
        node.nft(&format!(
            "table {ip} cni {{
                chain admit {{
                    type filter hook prerouting priority -150
                    meta mark set meta mark | 0x10000
                }}
                chain enforce {{
                    type filter hook forward priority 0
                    ct state invalid drop
                    meta mark & 0x10000 == 0 drop
                }}
                chain leave {{
                    type nat hook postrouting priority 90
                    {ip} saddr {pods} {ip} daddr != {pods} fib daddr type != local masquerade
                }}
            }}"
        ));
    }
}
