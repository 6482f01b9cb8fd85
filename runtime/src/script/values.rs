//! Converts a script's arguments to values, and matches results against its patterns.

use crate::api::error::{Error, Result};
use crate::api::objects::{ObjectKind, Ref};
use crate::api::store::Store;
use crate::api::values::Val;
use wast::core::{NanPattern, V128Pattern, WastArgCore, WastRetCore};
use wast::token::{F32, F64};
use wast::{WastArg, WastRet};

// A canonical NaN has all exponent bits and the quiet bit set, and no other payload.
const F32_CANONICAL_NAN: u64 = 0x7fc0_0000;
const F64_CANONICAL_NAN: u64 = 0x7ff8 << 48;
const F32_SIGN_BIT: u64 = 1 << 31;
const F64_SIGN_BIT: u64 = 1 << 63;

/// Converts `argument` to a value. A host reference (`ref.extern N` or `ref.host N`) becomes an `externref`
/// whose data is its `u32` ID.
pub(super) fn convert_argument(store: &mut Store<()>, argument: &WastArg) -> Result<Val> {
    let WastArg::Core(argument) = argument else { return Err(Error::host("components are not supported")) };
    Ok(match argument {
        WastArgCore::I32(value) => Val::I32(*value),
        WastArgCore::I64(value) => Val::I64(*value),
        WastArgCore::F32(value) => Val::F32(f32::from_bits(value.bits)),
        WastArgCore::F64(value) => Val::F64(f64::from_bits(value.bits)),
        WastArgCore::V128(value) => Val::V128(u128::from_le_bytes(value.to_le_bytes())),
        WastArgCore::RefNull(_) => Val::Null,
        WastArgCore::RefExtern(id) | WastArgCore::RefHost(id) => Val::Ref(Ref::new_extern(store, *id)?),
    })
}

pub(super) fn matches_all_results(
    store: &mut Store<()>,
    actual: &[Val],
    expected: &[WastRet],
) -> Result<bool> {
    let mut all_match = actual.len() == expected.len();
    for (actual, expected) in actual.iter().zip(expected) {
        all_match &= match expected {
            WastRet::Core(expected) => matches_result(store, actual, expected)?,
            _ => false,
        };
    }
    Ok(all_match)
}

/// Matches the `bits` of a float against `pattern`. If `pattern` is a literal value, `to_bits` returns its
/// bits.
fn matches_float<F>(
    bits: u64,
    pattern: &NanPattern<F>,
    to_bits: impl Fn(&F) -> u64,
    canonical_nan: u64,
    sign_bit: u64,
) -> bool {
    match pattern {
        NanPattern::Value(value) => bits == to_bits(value),
        NanPattern::CanonicalNan => bits & !sign_bit == canonical_nan,
        NanPattern::ArithmeticNan => bits & canonical_nan == canonical_nan,
    }
}

fn matches_f32(bits: u32, pattern: &NanPattern<F32>) -> bool {
    matches_float(bits.into(), pattern, |value| value.bits.into(), F32_CANONICAL_NAN, F32_SIGN_BIT)
}

fn matches_f64(bits: u64, pattern: &NanPattern<F64>) -> bool {
    matches_float(bits, pattern, |value| value.bits, F64_CANONICAL_NAN, F64_SIGN_BIT)
}

/// Matches each lane of `bits` against its pattern. `matches_lane` receives the lane in the low bits.
fn matches_lanes<T>(bits: u128, patterns: &[T], matches_lane: impl Fn(u128, &T) -> bool) -> bool {
    let lane_bits = u128::BITS as usize / patterns.len();
    patterns.iter().enumerate().all(|(index, pattern)| matches_lane(bits >> (index * lane_bits), pattern))
}

fn matches_vector(bits: u128, pattern: &V128Pattern) -> bool {
    match pattern {
        V128Pattern::I8x16(values) => matches_lanes(bits, values, |lane, &value| lane as i8 == value),
        V128Pattern::I16x8(values) => matches_lanes(bits, values, |lane, &value| lane as i16 == value),
        V128Pattern::I32x4(values) => matches_lanes(bits, values, |lane, &value| lane as i32 == value),
        V128Pattern::I64x2(values) => matches_lanes(bits, values, |lane, &value| lane as i64 == value),
        V128Pattern::F32x4(patterns) => {
            matches_lanes(bits, patterns, |lane, pattern| matches_f32(lane as u32, pattern))
        }
        V128Pattern::F64x2(patterns) => {
            matches_lanes(bits, patterns, |lane, pattern| matches_f64(lane as u64, pattern))
        }
    }
}

fn matches_result(store: &mut Store<()>, actual: &Val, expected: &WastRetCore) -> Result<bool> {
    use WastRetCore as Expected;
    Ok(match (actual, expected) {
        (_, Expected::Either(alternatives)) => {
            let mut any_matches = false;
            for alternative in alternatives {
                any_matches |= matches_result(store, actual, alternative)?;
            }
            any_matches
        }
        (Val::I32(actual), Expected::I32(expected)) => actual == expected,
        (Val::I64(actual), Expected::I64(expected)) => actual == expected,
        (Val::F32(actual), Expected::F32(pattern)) => matches_f32(actual.to_bits(), pattern),
        (Val::F64(actual), Expected::F64(pattern)) => matches_f64(actual.to_bits(), pattern),
        (Val::V128(actual), Expected::V128(pattern)) => matches_vector(*actual, pattern),
        (Val::Ref(actual), Expected::RefExtern(Some(id)) | Expected::RefHost(id)) => {
            actual.data::<u32>(store)?.as_deref() == Some(id)
        }
        (Val::Ref(actual), Expected::RefStruct) => actual.kind(store)? == ObjectKind::Struct,
        (Val::Ref(actual), Expected::RefArray) => actual.kind(store)? == ObjectKind::Array,
        (Val::Ref(actual), Expected::RefEq) => {
            matches!(actual.kind(store)?, ObjectKind::Struct | ObjectKind::Array)
        }
        (Val::Null, Expected::RefNull(_))
        | (Val::Func(_), Expected::RefFunc(_))
        | (Val::I31(_), Expected::RefI31 | Expected::RefEq)
        | (Val::I31(_) | Val::Ref(_), Expected::RefAny | Expected::RefExtern(None)) => true,
        _ => false,
    })
}
