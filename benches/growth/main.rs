//! How the costs of a running sluice grow with the cluster:
//! `cargo bench --bench growth [-- 1000x10 50000x10]`.
//!
//! Objects come from a stub, because a real API server would be the limit at these sizes.

mod run;

use sluice_lab::Population;

const SIZES: [&str; 3] = ["1000x10", "10000x25", "50000x10"];

fn main() {
    let given = Vec::from_iter(std::env::args().skip(1).filter(|it| !it.starts_with("--")));
    let sizes = if given.is_empty() { SIZES.map(str::to_owned).into() } else { given };
    let sizes = Vec::from_iter(sizes.iter().map(|size| {
        let numbers = size.split_once('x').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
        let (services, endpoints) = numbers.expect("a size is SERVICESxENDPOINTS, as in 1000x10");
        Population::new(services, endpoints)
    }));
    let columns = Vec::from_iter(sizes.iter().map(|&size| run::measure(size)));

    let row = |label: &str, cells: Vec<String>| println!("| {label} | {} |", cells.join(" | "));
    row("Services x endpoints", sizes.iter().map(Population::to_string).collect());
    println!("|---{}|", "|---".repeat(sizes.len()));
    for (index, (label, _)) in columns[0].iter().enumerate() {
        row(label, columns.iter().map(|column| column[index].1.clone()).collect());
    }
}
