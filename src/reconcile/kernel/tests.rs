use sluice_lab::Lab;
use sluice_model::Routing;
use sluice_netfilter::nft::Operation;

use super::*;

#[test]
fn a_kernel_without_nftables_is_named() {
    // Without nfnetlink there is no socket. Without nf_tables the request is unknown.
    let unknown = Error::Refused { request: "list nftables".into(), errno: Errno::EINVAL };
    for error in [Errno::EPROTONOSUPPORT.into(), unknown] {
        assert!(explain(error).to_string().contains("modprobe nf_tables"));
    }
}

#[test]
fn garbage_that_the_kernel_refuses_to_delete_is_deleted_by_a_later_call() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    node.nft("table ip sluice { chain unused { }; }");
    let mut kernel = node.netns().run(Kernel::open).unwrap();
    let host = Arc::new(Host::new(&Routing::default(), None, &[]));
    assert!(kernel.sync(&host, &[], Vec::new(), Vec::new).is_ok());
    kernel.collect_garbage().unwrap();

    node.nft("table ip sluice { chain user { jump unused; }; }");
    assert_eq!(kernel.collect_garbage().unwrap_err().errno(), Some(Errno::EBUSY));
    node.nft("flush chain ip sluice user");
    assert!(kernel.has_garbage());
    kernel.collect_garbage().unwrap();
    assert!(!kernel.has_garbage() && !node.nft("list table ip sluice").contains("unused"));
}

#[test]
fn a_set_that_is_resized_while_it_is_read_yields_each_element_once() {
    const ELEMENTS: u32 = 10_000;
    let lab = Lab::new();
    let node = &lab.nodes[0];
    let add = |numbers: std::ops::Range<u32>| {
        let list = Vec::from_iter(numbers.map(|it| it.to_string())).join(",");
        node.nft(&format!("add element ip sluice numbers {{ {list} }}"));
    };
    node.nft("table ip sluice { set numbers { type mark; }; }");
    add(0..ELEMENTS);

    let mut connection = node.netns().run(Connection::open).unwrap();
    let mut found = Vec::new();
    let each = |element: sluice_netfilter::nft::Element| {
        // Only growth makes the kernel resize a set at a moment of our choice.
        if found.is_empty() {
            add(ELEMENTS..3 * ELEMENTS);
        }
        found.push(u32::from_ne_bytes(element.key[..].try_into().unwrap()));
    };
    connection.read_elements(table(Family::V4), "numbers", each).unwrap();
    let listed = found.len();
    found.sort_unstable();
    found.dedup();
    assert_eq!([listed, found.len()], [3 * ELEMENTS as usize; 2]);
}

#[test]
fn nothing_is_committed_after_a_step_that_the_kernel_refuses() {
    let lab = Lab::new();
    let node = &lab.nodes[0];
    node.nft("add table ip sluice");
    let mut kernel = node.netns().run(Kernel::open).unwrap();
    let step = |number: u32| {
        let chain = format!("chain-{number}").into();
        let operation = if number == 2 {
            Operation::DeleteChain(chain)
        } else {
            Operation::AddChain(chain, None)
        };
        Step {
            service: Some(Name::new("shop", &number.to_string())),
            change: vec![(table(Family::V4), operation)],
            starts_commit: true,
            ..Step::default()
        }
    };

    let result = kernel.writer.push_many(|push| (0..20).try_for_each(|it| push(&step(it))));
    assert_eq!(result.unwrap_err().errno(), Some(Errno::ENOENT));
    assert_eq!(kernel.writer.take_refused(), Some(Name::new("shop", "2")));
    assert_eq!(node.nft("list table ip sluice").matches("chain chain-").count(), 2);
}
