//! Lays out the union of the object graphs of all steps, with dagre, so that no node moves between two steps.
//!
//! A node's *key* is its object's ID, or `root` followed by a root's name.

use super::object_names::{format_field_suffix, format_object};
use dagre::graph::{Graph, GraphOptions};
use dagre::{EdgeLabel, LayoutOptions, NodeLabel, RankDir};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use stillpoint::replay::{Action, ObjectInfo, Root, Step};

/// The dimensions of the text and the boxes that `object_graph.mjs` draws, in pixels.
const CHARACTER_WIDTH: f64 = 6.7;
const NODE_PADDING: f64 = 16.0;
const OBJECT_HEIGHT: f64 = 40.0;
const ROOT_HEIGHT: f64 = 24.0;
const EDGE_LABEL_HEIGHT: f64 = 14.0;
const SPACING: f64 = 20.0;
/// A longer name is truncated in the picture.
const MAX_CAPTION_LENGTH: usize = 24;
/// Only the first references to each object determine the layout, whose time grows quickly with their number and
/// length. The other references are drawn as arcs.
const MAX_ROUTED_EDGES_PER_OBJECT: usize = 3;
/// Beyond this many objects, only the very first reference to each does.
const MAX_FULLY_ROUTED_OBJECTS: usize = 50;

#[derive(Serialize)]
pub(super) struct Node {
    /// An object's name. It is empty for a root.
    name: String,
    caption: String,
    /// The center.
    x: f64,
    y: f64,
    width: f64,
    height: f64,
}

#[derive(Serialize)]
pub(super) struct GraphLayout {
    width: f64,
    height: f64,
    nodes: BTreeMap<String, Node>,
    /// The points of each routed edge, by the keys of its source and its target.
    routes: BTreeMap<String, BTreeMap<String, Vec<[f64; 2]>>>,
}

fn get_root_key(root: &Root) -> String {
    format!("root {}", root.name)
}

fn get_text_width(text: &str) -> f64 {
    text.chars().count().min(MAX_CAPTION_LENGTH) as f64 * CHARACTER_WIDTH
}

impl Node {
    fn new(name: String, caption: &str, height: f64) -> Self {
        let width = (get_text_width(caption) + NODE_PADDING).max(height);
        let caption = match caption.char_indices().nth(MAX_CAPTION_LENGTH) {
            Some(_) => caption.chars().take(MAX_CAPTION_LENGTH - 1).chain(['…']).collect(),
            None => caption.to_owned(),
        };
        Self { name, caption, x: 0.0, y: 0.0, width, height }
    }
}

/// Returns the source, the target and the label width of each edge to route.
fn select_routed_edges(infos: &[ObjectInfo], steps: &[Step]) -> Vec<(String, String, f64)> {
    let max_edge_count =
        if infos.len() <= MAX_FULLY_ROUTED_OBJECTS { MAX_ROUTED_EDGES_PER_OBJECT } else { 1 };
    let mut sources_by_target = vec![BTreeSet::new(); infos.len()];
    let mut edges = Vec::new();
    let mut add_edge = |source: String, target: usize, label_width| {
        if sources_by_target[target].len() < max_edge_count
            && sources_by_target[target].insert(source.clone())
        {
            edges.push((source, target.to_string(), label_width));
        }
    };
    let mut roots = &[][..];
    for step in steps {
        for (&id, state) in &step.objects {
            for edge in state.iter().flat_map(|state| &state.edges).filter(|edge| edge.target != id) {
                add_edge(
                    id.to_string(),
                    edge.target,
                    get_text_width(&format_field_suffix(&infos[id], edge.field_index)),
                );
            }
        }
        roots = step.roots.as_deref().unwrap_or(roots);
        // Nearly every new object is on the stack for a moment.
        let is_collecting = matches!(step.action, Action::BeginCollection(..));
        for root in roots.iter().filter(|root| !root.is_on_stack || is_collecting) {
            add_edge(get_root_key(root), root.target, 0.0);
        }
    }
    edges
}

impl GraphLayout {
    pub fn compute(infos: &[ObjectInfo], steps: &[Step]) -> Self {
        let mut nodes = BTreeMap::new();
        for root in steps.iter().flat_map(|step| step.roots.iter().flatten()) {
            nodes
                .entry(get_root_key(root))
                .or_insert_with(|| Node::new(String::new(), &root.name, ROOT_HEIGHT));
        }
        for &id in steps.iter().flat_map(|step| step.objects.keys()) {
            nodes
                .entry(id.to_string())
                .or_insert_with(|| Node::new(format_object(id), &infos[id].type_name, OBJECT_HEIGHT));
        }
        let mut graph =
            Graph::with_options(GraphOptions { directed: true, multigraph: true, compound: true });
        for (key, node) in &nodes {
            graph.set_node(
                key.clone(),
                Some(NodeLabel { width: node.width, height: node.height, ..NodeLabel::default() }),
            );
        }
        let edges = select_routed_edges(infos, steps);
        for (source, target, width) in &edges {
            let label = EdgeLabel { width: *width, height: EDGE_LABEL_HEIGHT, ..EdgeLabel::default() };
            graph.set_edge(source, target, Some(label), None);
        }
        let options = LayoutOptions {
            rankdir: RankDir::LR,
            nodesep: SPACING,
            ranksep: 1.5 * SPACING,
            marginx: SPACING / 2.0,
            marginy: SPACING,
            ..LayoutOptions::default()
        };
        dagre::layout(&mut graph, Some(options));

        let mut layout = Self { width: 0.0, height: 0.0, nodes, routes: BTreeMap::new() };
        let mut extend_bounds = |x: f64, y: f64| {
            layout.width = layout.width.max(x + SPACING);
            layout.height = layout.height.max(y + SPACING);
        };
        for (key, node) in &mut layout.nodes {
            let label = graph.node(key).expect("the node was added");
            node.x = label.x.unwrap_or_default().round();
            node.y = label.y.unwrap_or_default().round();
            extend_bounds(node.x + node.width / 2.0, node.y + node.height / 2.0);
        }
        for (source, target, _) in edges {
            let label = graph.edge(&source, &target, None).expect("the edge was added");
            let points = Vec::from_iter(label.points.iter().map(|point| [point.x.round(), point.y.round()]));
            points.iter().for_each(|&[x, y]| extend_bounds(x, y));
            layout.routes.entry(source).or_default().insert(target, points);
        }
        layout
    }
}
