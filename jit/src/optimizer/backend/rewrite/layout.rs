//! Assigns offsets to fragments of machine code, selects the size of each branch, and resolves the references
//! between fragments.
//!
//! Sizes are selected with the maximum padding assumed everywhere. Distances can then only shrink, so a branch
//! that has been made short stays in range.

use crate::x64;
use smallvec::SmallVec;
use std::ops::Range;

pub(super) const DISPLACEMENT_BYTES: u32 = size_of::<u32>() as u32;
/// Half a cache line, and the size of the blocks that many processors fetch and predict.
const LOOP_ALIGNMENT: u32 = 32;
/// The size of the widest constant, a vector.
const CONSTANT_POOL_ALIGNMENT: u32 = 16;
/// Shortening some branches brings others into range, but few after this many rounds.
const RELAXATION_ROUNDS: usize = 2;

const SHORT_JCC: u8 = 0x70;
const NEAR_JCC: [u8; 2] = [0x0f, 0x80];
const SHORT_JMP: u8 = 0xeb;
const NEAR_JMP: u8 = 0xe9;
/// The bits of a conditional branch's opcode that hold its condition.
const CONDITION_MASK: u8 = 0x0f;

/// An instruction or a piece of data, which moves as a whole.
pub(super) struct Fragment {
    pub old_offset: u32,
    /// Empty for a branch, until it is laid out.
    pub bytes: SmallVec<u8, 16>,
    pub kind: FragmentKind,
    pub padding: Padding,
}

/// The references that a fragment makes to other fragments.
#[derive(Clone, Copy)]
pub(super) enum FragmentKind {
    Plain,
    /// `condition` is `None` for an unconditional branch.
    Branch {
        condition: Option<u8>,
        old_target: u32,
        is_short: bool,
    },
    /// An instruction with an operand that is relative to the instruction pointer.
    DataReference {
        displacement_offset: usize,
        old_target: u32,
    },
    /// Each entry is its target's distance from the start of the table.
    JumpTable,
}

/// The constraint that padding before a fragment satisfies.
#[derive(Clone, Copy)]
pub(super) enum Padding {
    None,
    LoopHead,
    /// The fragment's final displacement must be [patchable](x64::is_displacement_patchable).
    PatchableCall,
    /// The fragment must keep the alignment of its old offset.
    ConstantPool,
}

impl FragmentKind {
    pub fn new_branch(condition: Option<u8>, old_target: u32) -> Self {
        Self::Branch { condition, old_target, is_short: false }
    }
}

/// Returns the condition of the conditional branch that `bytes` encode.
pub(super) fn decode_condition(bytes: &[u8]) -> u8 {
    let opcode = if bytes[0] == NEAR_JCC[0] { bytes[1] } else { bytes[0] };
    opcode & CONDITION_MASK
}

fn encode_branch(condition: Option<u8>, is_short: bool, displacement: i32) -> SmallVec<u8, 16> {
    let [d0, d1, d2, d3] = displacement.to_le_bytes();
    match (condition, is_short) {
        (Some(condition), true) => [SHORT_JCC | condition, d0].into(),
        (Some(condition), false) => [NEAR_JCC[0], NEAR_JCC[1] | condition, d0, d1, d2, d3].into(),
        (None, true) => [SHORT_JMP, d0].into(),
        (None, false) => [NEAR_JMP, d0, d1, d2, d3].into(),
    }
}

impl Fragment {
    fn get_size(&self) -> u32 {
        match self.kind {
            FragmentKind::Branch { condition, is_short, .. } => {
                encode_branch(condition, is_short, 0).len() as u32
            }
            _ => self.bytes.len() as u32,
        }
    }

    fn get_max_padding(&self) -> u32 {
        match self.padding {
            Padding::None => 0,
            Padding::LoopHead => LOOP_ALIGNMENT - 1,
            Padding::PatchableCall => DISPLACEMENT_BYTES - 1,
            Padding::ConstantPool => CONSTANT_POOL_ALIGNMENT - 1,
        }
    }

    /// Returns the padding that the fragment needs if the previous one ends at `offset`.
    fn compute_padding(&self, offset: u32) -> u32 {
        match self.padding {
            Padding::None => 0,
            Padding::LoopHead => offset.next_multiple_of(LOOP_ALIGNMENT) - offset,
            Padding::PatchableCall => {
                let displacement_offset = offset + self.get_size() - DISPLACEMENT_BYTES;
                let is_unpatchable =
                    |padding: &u32| !x64::is_displacement_patchable(displacement_offset + padding);
                (0..).take_while(is_unpatchable).count() as u32
            }
            Padding::ConstantPool => self.old_offset.wrapping_sub(offset) % CONSTANT_POOL_ALIGNMENT,
        }
    }
}

/// Returns the offsets of each of `fragments`, given a function from a fragment and an offset to the padding.
fn assign_offsets(fragments: &[Fragment], get_padding: impl Fn(&Fragment, u32) -> u32) -> Vec<Range<u32>> {
    let mut end = 0;
    let place_fragment = |fragment: &Fragment| {
        let start = end + get_padding(fragment, end);
        end = start + fragment.get_size();
        start..end
    };
    fragments.iter().map(place_fragment).collect()
}

/// Returns the offset among `new_offsets` that corresponds to `old_offset`.
fn map_offset(fragments: &[Fragment], new_offsets: &[Range<u32>], old_offset: u32) -> u32 {
    let index = fragments.partition_point(|fragment| fragment.old_offset <= old_offset) - 1;
    new_offsets[index].start + (old_offset - fragments[index].old_offset)
}

fn shorten_branches(fragments: &mut [Fragment]) {
    let offsets = assign_offsets(fragments, |fragment, _| fragment.get_max_padding());
    for index in 0..fragments.len() {
        if let FragmentKind::Branch { condition, old_target, is_short: false } = fragments[index].kind {
            let displacement = map_offset(fragments, &offsets, old_target).wrapping_sub(offsets[index].end);
            let is_short = i8::try_from(displacement as i32).is_ok();
            fragments[index].kind = FragmentKind::Branch { condition, old_target, is_short };
        }
    }
}

/// Returns the code for `fragments`, which must be sorted by their old offsets, and the new offsets of each.
pub(super) fn lay_out_fragments(fragments: &mut [Fragment]) -> (Vec<u8>, Vec<Range<u32>>) {
    for _ in 0..RELAXATION_ROUNDS {
        shorten_branches(fragments);
    }
    let new_offsets = assign_offsets(fragments, Fragment::compute_padding);
    let get_distance =
        |origin, old_target| map_offset(fragments, &new_offsets, old_target).wrapping_sub(origin);
    let mut code = Vec::with_capacity(new_offsets.last().map_or(0, |offsets| offsets.end as usize));
    for (fragment, &Range { start, end }) in fragments.iter().zip(&new_offsets) {
        let padding_start = code.len();
        code.resize(start as usize, 0);
        if !matches!(fragment.padding, Padding::ConstantPool) {
            x64::fill_with_nops(&mut code[padding_start..]);
        }
        code.extend_from_slice(&fragment.bytes);
        match fragment.kind {
            FragmentKind::Plain => {}
            FragmentKind::Branch { condition, old_target, is_short } => {
                let displacement = get_distance(end, old_target) as i32;
                assert!(!is_short || i8::try_from(displacement).is_ok(), "distances only shrink");
                code.extend(encode_branch(condition, is_short, displacement));
            }
            FragmentKind::DataReference { displacement_offset, old_target } => {
                let displacement = get_distance(end, old_target).to_le_bytes();
                code[start as usize + displacement_offset..][..displacement.len()]
                    .copy_from_slice(&displacement);
            }
            FragmentKind::JumpTable => {
                let (entries, _) = code[start as usize..].as_chunks_mut();
                for entry in entries {
                    let old_target = fragment.old_offset.wrapping_add(u32::from_le_bytes(*entry));
                    *entry = get_distance(start, old_target).to_le_bytes();
                }
            }
        }
    }
    (code, new_offsets)
}

#[cfg(test)]
mod tests {
    use super::super::BITNESS;
    use super::*;
    use iced_x86::{Decoder, DecoderOptions, Mnemonic};

    /// Each old offset is this many times the fragment's index.
    const OLD_STRIDE: u32 = 8;

    fn generate_fragment(rng: &mut fastrand::Rng, index: u32, fragment_count: u32) -> Fragment {
        let old_target = OLD_STRIDE * rng.u32(index.saturating_sub(60)..fragment_count.min(index + 60));
        let (bytes, kind, padding): (&[u8], _, _) = match rng.u8(..8) {
            0 => (&[], FragmentKind::new_branch(Some(rng.u8(..16)), old_target), Padding::None),
            1 => (&[], FragmentKind::new_branch(None, old_target), Padding::None),
            // `call rel32`
            2 => (&[0xe8, 0, 0, 0, 0], FragmentKind::Plain, Padding::PatchableCall),
            // `cmp byte [rip + 0], 1`
            3 => {
                let kind = FragmentKind::DataReference { displacement_offset: 2, old_target };
                (&[0x80, 0x3d, 0, 0, 0, 0, 1], kind, Padding::None)
            }
            // `inc eax`
            _ => (
                &[0xff, 0xc0],
                FragmentKind::Plain,
                if rng.u8(..20) == 0 { Padding::LoopHead } else { Padding::None },
            ),
        };
        Fragment { old_offset: OLD_STRIDE * index, bytes: bytes.into(), kind, padding }
    }

    #[test]
    fn random_fragments_keep_their_targets_and_satisfy_their_padding() {
        const FRAGMENT_COUNT: u32 = 300;
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut fragments: Vec<_> =
                (0..FRAGMENT_COUNT).map(|index| generate_fragment(&mut rng, index, FRAGMENT_COUNT)).collect();
            let (code, new_offsets) = lay_out_fragments(&mut fragments);
            let decoder = Decoder::new(BITNESS, &code, DecoderOptions::NONE);
            let instructions: Vec<_> =
                decoder.into_iter().filter(|instruction| instruction.mnemonic() != Mnemonic::Nop).collect();
            assert_eq!(instructions.len(), fragments.len(), "seed {seed}");
            assert!(instructions.iter().any(|instruction| instruction.is_jcc_short()), "seed {seed}");
            for ((instruction, fragment), offsets) in instructions.iter().zip(&fragments).zip(&new_offsets) {
                assert_eq!(instruction.ip32()..instruction.next_ip32(), *offsets, "seed {seed}");
                let get_new_target =
                    |old_target| u64::from(new_offsets[(old_target / OLD_STRIDE) as usize].start);
                match fragment.kind {
                    FragmentKind::Branch { condition, old_target, .. } => {
                        assert_eq!(
                            instruction.near_branch_target(),
                            get_new_target(old_target),
                            "seed {seed}"
                        );
                        // The decoder numbers the conditions from 1, and uses 0 for none.
                        assert_eq!(instruction.condition_code() as u8, condition.map_or(0, |code| code + 1));
                    }
                    FragmentKind::DataReference { old_target, .. } => {
                        assert_eq!(
                            instruction.ip_rel_memory_address(),
                            get_new_target(old_target),
                            "seed {seed}"
                        );
                    }
                    _ => {}
                }
                match fragment.padding {
                    Padding::LoopHead => assert_eq!(offsets.start % 32, 0, "seed {seed}"),
                    Padding::PatchableCall => assert_eq!((offsets.start + 1) / 8, (offsets.end - 1) / 8),
                    _ => {}
                }
            }
        }
    }
}
