//! The graph of imports between modules, and the rules that it must keep.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::resolve::{Target, meanings};
use super::source::{Module, Modules, Segments};

/// For each module, those that it imports from, with the paths that do so.
type Graph = BTreeMap<Segments, BTreeMap<Segments, BTreeSet<String>>>;

/// The paths in a module's code, apart from its variables.
fn mentions(module: &Module) -> impl Iterator<Item = &Segments> {
    module.mentions.iter().filter(|path| path.len() > 1 || !module.variables.contains(&path[0]))
}

/// The imports between the files of each crate.
fn files(modules: &Modules) -> Graph {
    let mut graph = Graph::new();
    for (within, module) in modules {
        let mut add = |to: &Segments, path: &Segments| {
            let to = &modules[to].file;
            if to[0] == within[0] && *to != module.file {
                let edges = graph.entry(module.file.clone()).or_default();
                edges.entry(to.clone()).or_default().insert(path.last().unwrap().clone());
            }
        };
        for import in module.imports.iter().filter(|import| !import.is_reexport) {
            for meaning in meanings(modules, within, &import.path) {
                match meaning.target {
                    Target::ItemOf(to) => add(&to, &import.path),
                    // A glob may bring in a trait that is used and never named.
                    Target::Module(to) if import.name.is_none() => add(&to, &import.path),
                    // Naming a module costs nothing by itself. The paths that start with it are mentions.
                    Target::Module(_) | Target::Foreign => {}
                }
            }
        }
        for path in mentions(module) {
            for meaning in meanings(modules, within, path) {
                if let Target::ItemOf(to) = meaning.target {
                    add(&to, path);
                }
            }
        }
    }
    graph
}

/// The imports between modules of one parent, each with its descendants folded in.
fn siblings(files: &Graph) -> Graph {
    let mut graph = Graph::new();
    for (from, edges) in files {
        for (to, names) in edges {
            if let Some(level) = from.iter().zip(to).position(|(a, b)| a != b) {
                let edges = graph.entry(from[..=level].into()).or_default();
                edges.entry(to[..=level].into()).or_default().extend(names.iter().cloned());
            }
        }
    }
    graph
}

/// The modules on a shortest way from one to another, both included.
fn shortest_way<'a>(graph: &'a Graph, from: &'a Segments, to: &Segments) -> Option<Vec<&'a Segments>> {
    let mut seen = BTreeSet::from([from]);
    let mut ways = VecDeque::from([vec![from]]);
    while let Some(way) = ways.pop_front() {
        let last = way[way.len() - 1];
        if last == to {
            return Some(way);
        }
        for next in graph.get(last).into_iter().flat_map(BTreeMap::keys) {
            if seen.insert(next) {
                ways.push_back([&way[..], &[next]].concat());
            }
        }
    }
    None
}

fn describe(graph: &Graph, cycle: &[&Segments]) -> String {
    let mut text = cycle[0].join("::");
    for (index, from) in cycle.iter().enumerate() {
        let to = cycle[(index + 1) % cycle.len()];
        let names: Vec<_> = graph[*from][to].iter().take(3).map(String::as_str).collect();
        text += &format!(" -> {} ({})", to.join("::"), names.join(", "));
    }
    text
}

/// The shortest cycle through each import that lies on one, with up to three of the names that each step imports.
pub fn cycles(modules: &Modules) -> Vec<String> {
    let files = files(modules);
    let mut found = BTreeMap::new();
    for graph in [&files, &siblings(&files)] {
        for (from, edges) in graph {
            for mut cycle in edges.keys().filter_map(|to| shortest_way(graph, to, from)) {
                let first = (0..cycle.len()).min_by_key(|&index| cycle[index]).unwrap();
                cycle.rotate_left(first);
                let key: Vec<Segments> = cycle.iter().copied().cloned().collect();
                found.entry(key).or_insert_with(|| describe(graph, &cycle));
            }
        }
    }
    found.into_values().collect()
}
