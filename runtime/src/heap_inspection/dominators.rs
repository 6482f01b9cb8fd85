//! Dominators of the object graph, and from them retained sizes.
//!
//! A node *dominates* another if every path from the roots to the other passes through it. It *retains* every
//! node that it dominates. The algorithm is the simple version of Lengauer and Tarjan (1979):
//!
//! 1. Number the nodes in depth-first preorder. All later steps identify a node by that index.
//! 2. In reverse preorder, compute each node's *semidominator*: the earliest node with a path to it whose
//!    inner nodes all come after it. A path-compressed forest of the processed nodes answers the necessary
//!    queries.
//! 3. Derive each immediate dominator from the semidominators, either directly or in a final pass in
//!    preorder.
//!
//! Nothing here recurses, and the time is O(m log n) for n nodes and m edges.

use super::ObjectGraph;
use rustc_hash::FxHashMap;
use stillpoint_jit::types::TypeId;

const NO_NODE: u32 = u32::MAX;

/// A vector that is indexed by a node's ID or by its preorder index.
struct NodeMap<T>(Vec<T>);

impl<T> std::ops::Index<u32> for NodeMap<T> {
    type Output = T;

    fn index(&self, node: u32) -> &T {
        &self.0[node as usize]
    }
}

impl<T> std::ops::IndexMut<u32> for NodeMap<T> {
    fn index_mut(&mut self, node: u32) -> &mut T {
        &mut self.0[node as usize]
    }
}

fn create_node_map<T: Clone>(node_count: u32, value: T) -> NodeMap<T> {
    NodeMap(vec![value; node_count as usize])
}

fn create_identity_map(node_count: u32) -> NodeMap<u32> {
    NodeMap((0..node_count).collect())
}

/// A depth-first spanning tree.
struct Preorder {
    /// By preorder index: the node's ID.
    nodes: NodeMap<u32>,
    /// By node ID: the preorder index.
    preorder_indices: NodeMap<u32>,
    /// By preorder index: the parent's preorder index.
    parents: NodeMap<u32>,
}

fn compute_preorder<'a>(node_count: u32, get_successors: &impl Fn(u32) -> &'a [u32]) -> Preorder {
    let mut nodes = Vec::new();
    let mut preorder_indices = create_node_map(node_count, NO_NODE);
    let mut parents = Vec::new();
    // Each entry is a node's ID and the preorder index of the node that reached it.
    let mut stack = vec![(0, 0)];
    while let Some((node, parent_index)) = stack.pop() {
        if preorder_indices[node] != NO_NODE {
            continue;
        }
        let index = nodes.len() as u32;
        preorder_indices[node] = index;
        nodes.push(node);
        parents.push(parent_index);
        for &successor in get_successors(node) {
            if preorder_indices[successor] == NO_NODE {
                stack.push((successor, index));
            }
        }
    }
    Preorder { nodes: NodeMap(nodes), preorder_indices, parents: NodeMap(parents) }
}

/// The predecessors of every node, by preorder index, in compressed sparse row form.
struct PredecessorLists {
    /// The start of each node's list in `predecessors`, and the end of the last.
    starts: NodeMap<usize>,
    predecessors: Vec<u32>,
}

impl PredecessorLists {
    fn new<'a>(preorder: &Preorder, node_count: u32, get_successors: &impl Fn(u32) -> &'a [u32]) -> Self {
        // This is a counting sort. `starts` holds each list's length, then its end, and finally its start.
        let mut starts = create_node_map(node_count + 1, 0);
        for source in 0..node_count {
            for &successor in get_successors(preorder.nodes[source]) {
                starts[preorder.preorder_indices[successor]] += 1;
            }
        }
        let mut edge_count = 0;
        for start in &mut starts.0 {
            edge_count += *start;
            *start = edge_count;
        }
        let mut predecessors = vec![0; edge_count];
        for source in 0..node_count {
            for &successor in get_successors(preorder.nodes[source]) {
                let start = &mut starts[preorder.preorder_indices[successor]];
                *start -= 1;
                predecessors[*start] = source;
            }
        }
        Self { starts, predecessors }
    }

    fn get_predecessors(&self, node: u32) -> &[u32] {
        &self.predecessors[self.starts[node]..self.starts[node + 1]]
    }
}

/// The forest of Lengauer and Tarjan. A node is linked to its parent once it has been processed.
struct LinkedForest {
    /// Initially the parent in the spanning tree. Path compression replaces that with a higher ancestor.
    ancestors: NodeMap<u32>,
    /// The node with the minimum semidominator on the compressed path from each node to its ancestor.
    labels: NodeMap<u32>,
    /// Scratch space for path compression.
    path: Vec<u32>,
}

impl LinkedForest {
    /// Returns the node with the minimum semidominator on the path from `node` toward the root of its tree:
    /// the paper's EVAL. A node is linked if its preorder index is at least `first_linked`.
    #[inline]
    fn find_min_semidominator(&mut self, semidominators: &NodeMap<u32>, node: u32, first_linked: u32) -> u32 {
        let mut current = node;
        while current >= first_linked && self.ancestors[current] >= first_linked {
            self.path.push(current);
            current = self.ancestors[current];
        }
        while let Some(descendant) = self.path.pop() {
            let ancestor = self.ancestors[descendant];
            if semidominators[self.labels[ancestor]] < semidominators[self.labels[descendant]] {
                self.labels[descendant] = self.labels[ancestor];
            }
            self.ancestors[descendant] = self.ancestors[ancestor];
        }
        self.labels[node]
    }
}

struct DominatorTree {
    /// By preorder index: the node's ID.
    nodes: NodeMap<u32>,
    /// By preorder index: the preorder index of the immediate dominator.
    immediate_dominators: NodeMap<u32>,
}

/// Computes the dominator tree of a graph in which every node is reachable from node 0.
fn compute_dominators<'a>(node_count: u32, get_successors: impl Fn(u32) -> &'a [u32]) -> DominatorTree {
    let preorder = compute_preorder(node_count, &get_successors);
    let predecessor_lists = PredecessorLists::new(&preorder, node_count, &get_successors);
    let Preorder { nodes, preorder_indices, parents } = preorder;
    // Freed now, to lower the peak memory use.
    drop(preorder_indices);

    let mut semidominators = create_identity_map(node_count);
    let mut forest =
        LinkedForest { ancestors: parents, labels: create_identity_map(node_count), path: Vec::new() };
    // A node waits in the bucket of its semidominator. Meanwhile its entry in `immediate_dominators` is the
    // link to the next node in that bucket.
    let mut bucket_heads = create_node_map(node_count, NO_NODE);
    let mut immediate_dominators = create_node_map(node_count, 0);
    for node in (1..node_count).rev() {
        // `node` is not linked yet, so path compression has not changed its ancestor.
        let parent = forest.ancestors[node];
        for &predecessor in predecessor_lists.get_predecessors(node) {
            let min_node = forest.find_min_semidominator(&semidominators, predecessor, node + 1);
            semidominators[node] = semidominators[node].min(semidominators[min_node]);
        }
        immediate_dominators[node] = std::mem::replace(&mut bucket_heads[semidominators[node]], node);

        let mut bucket_node = std::mem::replace(&mut bucket_heads[parent], NO_NODE);
        while bucket_node != NO_NODE {
            let min_node = forest.find_min_semidominator(&semidominators, bucket_node, node);
            // If `min_node` has the smaller semidominator, both nodes have the same immediate dominator.
            // `min_node` is stored for now, and the final pass replaces it with that dominator.
            let dominator =
                if semidominators[min_node] < semidominators[bucket_node] { min_node } else { parent };
            bucket_node = std::mem::replace(&mut immediate_dominators[bucket_node], dominator);
        }
    }
    for node in 1..node_count {
        if immediate_dominators[node] != semidominators[node] {
            immediate_dominators[node] = immediate_dominators[immediate_dominators[node]];
        }
    }
    DominatorTree { nodes, immediate_dominators }
}

/// The state of one type during the traversal of the dominator tree.
#[derive(Default)]
struct TypeRetention {
    /// The number of objects of the type on the path from the root to the current node.
    dominator_count: u32,
    retained_bytes: u64,
}

/// Returns the bytes that the objects of each type retain. An object that another of its type dominates is
/// not counted again.
pub(super) fn compute_retained_bytes_by_type(graph: &ObjectGraph) -> FxHashMap<TypeId, u64> {
    let node_count = graph.get_node_range().end;
    let DominatorTree { nodes, immediate_dominators } =
        compute_dominators(node_count, |node| graph.get_successors(node));

    // A dominator precedes the nodes that it dominates, so reverse preorder sums the tree from the bottom up.
    let mut retained_bytes = NodeMap(nodes.0.iter().map(|&node| graph.get_node_bytes(node)).collect());
    let mut first_children = create_node_map(node_count, NO_NODE);
    let mut next_siblings = create_node_map(node_count, NO_NODE);
    for index in (1..node_count).rev() {
        let dominator = immediate_dominators[index];
        retained_bytes[dominator] += retained_bytes[index];
        next_siblings[index] = std::mem::replace(&mut first_children[dominator], index);
    }

    // A depth-first traversal of the dominator tree, which unlinks each child as it enters it.
    let get_type = |index| graph.node_types[nodes[index] as usize];
    let mut retention_by_type = FxHashMap::<TypeId, TypeRetention>::default();
    let mut current = 0;
    loop {
        let child = first_children[current];
        if child != NO_NODE {
            first_children[current] = next_siblings[child];
            current = child;
            let retention = retention_by_type.entry(get_type(child)).or_default();
            if retention.dominator_count == 0 {
                retention.retained_bytes += retained_bytes[child];
            }
            retention.dominator_count += 1;
        } else if current != 0 {
            retention_by_type.entry(get_type(current)).or_default().dominator_count -= 1;
            current = immediate_dominators[current];
        } else {
            break;
        }
    }
    retention_by_type.into_iter().map(|(ty, retention)| (ty, retention.retained_bytes)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns, for each node, whether it is reachable from node 0 without passing through `removed_node`.
    fn find_reachable_without(successors: &[Vec<u32>], removed_node: u32) -> Vec<bool> {
        let mut is_reachable = vec![false; successors.len()];
        let mut stack = vec![0];
        while let Some(node) = stack.pop() {
            if node != removed_node && !is_reachable[node as usize] {
                is_reachable[node as usize] = true;
                stack.extend(&successors[node as usize]);
            }
        }
        is_reachable
    }

    /// Returns the successor lists of a random graph in which every node is reachable from node 0.
    fn generate_graph(rng: &mut fastrand::Rng) -> Vec<Vec<u32>> {
        let node_count = rng.u32(1..30);
        let mut successors = vec![Vec::new(); node_count as usize];
        for node in 1..node_count {
            let parent = rng.u32(node.saturating_sub(3)..node);
            successors[parent as usize].push(node);
        }
        let extra_edge_count = rng.u32(..node_count);
        for _ in 0..extra_edge_count {
            let source = rng.u32(..node_count);
            let target = rng.u32(..node_count);
            successors[source as usize].push(target);
        }
        successors
    }

    #[test]
    fn a_node_dominates_exactly_the_nodes_that_are_unreachable_without_it() {
        for seed in 0..500 {
            let successors = generate_graph(&mut fastrand::Rng::with_seed(seed));
            let node_count = successors.len() as u32;
            let tree = compute_dominators(node_count, |node| &successors[node as usize]);
            let get_dominator = |&index: &u32| (index != 0).then(|| tree.immediate_dominators[index]);
            for removed_node in 1..node_count {
                let is_reachable = find_reachable_without(&successors, removed_node);
                for index in 1..node_count {
                    let mut dominators = std::iter::successors(Some(index), get_dominator);
                    let is_dominated = dominators.any(|dominator| tree.nodes[dominator] == removed_node);
                    assert_eq!(is_dominated, !is_reachable[tree.nodes[index] as usize], "{successors:?}");
                }
            }
        }
    }
}
