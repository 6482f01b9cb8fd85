//! Renders a flame graph, with callers above their callees. The width of a node is proportional to its weight.

use crate::chart::{LabelFormatter, get_color_class};
use crate::units::format_percent;
use maud::{Markup, html};

/// The height of one stack level. It must match `page.css`.
const ROW_HEIGHT_PIXELS: usize = 20;
/// A node that is narrower than this fraction of the graph, about two pixels, is omitted.
const MIN_WIDTH_FRACTION: f64 = 0.002;

/// A call stack, and the time or the bytes attributed to it.
pub(super) struct StackSample<'a> {
    /// Outermost first.
    pub names: Vec<&'a str>,
    pub weight: f64,
}

struct FlameGraphNode<'a> {
    name: &'a str,
    depth: usize,
    /// The position of the left edge, in units of weight.
    start_offset: f64,
    weight: f64,
}

/// Creates a node for each stack prefix whose total weight is at least `min_weight`. `samples` must be sorted by
/// their names, so that those with a common prefix are adjacent.
fn lay_out_nodes<'a>(samples: &[StackSample<'a>], min_weight: f64) -> Vec<FlameGraphNode<'a>> {
    debug_assert!(samples.is_sorted_by_key(|sample| &sample.names));
    let mut nodes = Vec::new();
    // Each entry is the samples that share a prefix, the length of that prefix, and their left edge.
    let mut worklist = vec![(samples, 0, 0.0)];
    while let Some((samples, depth, mut start_offset)) = worklist.pop() {
        for group in samples.chunk_by(|left, right| left.names.get(depth) == right.names.get(depth)) {
            let weight: f64 = group.iter().map(|sample| sample.weight).sum();
            if weight >= min_weight
                && let Some(name) = group[0].names.get(depth)
            {
                nodes.push(FlameGraphNode { name, depth, start_offset, weight });
                worklist.push((group, depth + 1, start_offset));
            }
            start_offset += weight;
        }
    }
    nodes
}

fn render_node(node: &FlameGraphNode, total_weight: f64, format_weight: LabelFormatter) -> Markup {
    let top_pixels = node.depth * ROW_HEIGHT_PIXELS;
    let left_percent = 100.0 * node.start_offset / total_weight;
    let width_percent = 100.0 * node.weight / total_weight;
    let style = format!("top:{top_pixels}px;left:{left_percent:.2}%;width:{width_percent:.2}%");
    let share = format_percent(node.weight / total_weight);
    let tooltip = format!("{}: {}, {share}", node.name, format_weight(node.weight));
    html! {
        div title=(tooltip) style=(style) { span { (node.name) } }
    }
}

/// Renders `samples` as a titled section, which is empty if they have no weight.
pub(super) fn render_flame_graph(
    title: &str,
    color_index: usize,
    format_weight: LabelFormatter,
    mut samples: Vec<StackSample>,
) -> Markup {
    samples.retain(|sample| sample.weight > 0.0);
    // Collapse direct recursion, which would add height but no information.
    for sample in &mut samples {
        sample.names.dedup();
    }
    samples.sort_by(|left, right| left.names.cmp(&right.names));
    let total_weight: f64 = samples.iter().map(|sample| sample.weight).sum();
    let nodes = lay_out_nodes(&samples, total_weight * MIN_WIDTH_FRACTION);
    let Some(max_depth) = nodes.iter().map(|node| node.depth).max() else { return html! {} };
    let height_pixels = (max_depth + 1) * ROW_HEIGHT_PIXELS;
    html! {
        section {
            h2 { (title) small { (format_weight(total_weight)) } }
            p.note { "Callers are above their callees, and width is proportional to share. Hover over a function for its values." }
            div.flames.(get_color_class(color_index)) style={ "height:" (height_pixels) "px" } {
                @for node in &nodes {
                    (render_node(node, total_weight, format_weight))
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callees_nest_within_callers_and_nodes_below_the_minimum_weight_are_omitted() {
        let stacks = [("a", 1.0), ("a b", 2.0), ("a b c", 3.0), ("a d", 0.5), ("a e", 1.0), ("f", 4.0)];
        let samples = stacks.map(|(names, weight)| StackSample { names: names.split(' ').collect(), weight });
        let mut nodes = lay_out_nodes(&samples, 1.0);
        nodes.sort_by_key(|node| node.name);
        let actual: Vec<_> =
            nodes.iter().map(|node| (node.name, node.depth, node.start_offset, node.weight)).collect();
        assert_eq!(
            actual,
            [
                ("a", 0, 0.0, 7.5),
                ("b", 1, 1.0, 5.0),
                ("c", 2, 3.0, 3.0),
                ("e", 1, 6.5, 1.0),
                ("f", 0, 7.5, 4.0)
            ]
        );
    }
}
