//! The host's representation of Wasm values, and its conversion to and from the bits that compiled code uses.

use crate::api::error::{Error, Result};
use crate::api::func::Func;
use crate::api::objects::Ref;
use crate::vm::calls::entry::CallArguments;
use crate::vm::threads::mutator::MutatorThread;
use std::fmt;
use stillpoint_gc::Object;
use stillpoint_jit::abi::{AbiRegisters, ValueBits, tag_i31};
use stillpoint_jit::types::{HeapType, RefType, ValType};

/// A Wasm value of any type. `anyref` and `externref` have the same set of values.
#[derive(Clone, Debug)]
pub enum Val {
    /// An `i32`.
    I32(i32),
    /// An `i64`.
    I64(i64),
    /// An `f32`.
    F32(f32),
    /// An `f64`.
    F64(f64),
    /// A `v128`.
    V128(u128),
    /// The null reference, of any nullable reference type.
    Null,
    /// An `i31ref`, sign-extended.
    I31(i32),
    /// A reference to a function.
    Func(Func),
    /// A reference to a heap object.
    Ref(Ref),
}

impl fmt::Display for Val {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::I32(value) | Self::I31(value) => write!(f, "{value}"),
            Self::I64(value) => write!(f, "{value}"),
            Self::F32(value) => write!(f, "{value}"),
            Self::F64(value) => write!(f, "{value}"),
            Self::V128(value) => write!(f, "{value:#034x}"),
            Self::Null => f.write_str("null"),
            Self::Func(_) => f.write_str("func"),
            Self::Ref(_) => f.write_str("ref"),
        }
    }
}

/// These conversions require a running thread. They reach no safepoint, so no object moves during them.
impl Val {
    /// Returns the value's bits. Fails unless the value has type `ty` and belongs to the store of `thread`.
    pub(crate) fn lower_to_bits(&self, thread: &MutatorThread, ty: ValType) -> Result<ValueBits> {
        let non_null = |heap| ValType::Ref(RefType::non_null(heap));
        let (actual_type, bits) = match self {
            Self::I32(value) => (ValType::I32, ValueBits::from(*value as u32)),
            Self::I64(value) => (ValType::I64, ValueBits::from(*value as u64)),
            Self::F32(value) => (ValType::F32, value.to_bits().into()),
            Self::F64(value) => (ValType::F64, value.to_bits().into()),
            Self::V128(value) => (ValType::V128, *value),
            Self::Null if matches!(ty, ValType::Ref(RefType { nullable: true, .. })) => return Ok(0),
            Self::Null => (ValType::Ref(RefType::nullable(HeapType::None)), 0),
            Self::I31(value) => (non_null(HeapType::I31), tag_i31(*value as u32) as ValueBits),
            Self::Func(function) => {
                let record = function.get_record(&thread.store)?;
                (ValType::object(record.ty), std::ptr::from_ref(record) as usize as ValueBits)
            }
            Self::Ref(reference) => {
                let object = reference.0.get_object(thread)?;
                let type_id = thread.get_type_definition(object).id;
                (ValType::object(type_id), object.to_address() as ValueBits)
            }
        };
        // `externref` has the same values as `anyref`.
        let expected_type = match ty {
            ValType::Ref(ref_type) if ref_type.heap == HeapType::Extern => {
                ValType::Ref(RefType { heap: HeapType::Any, ..ref_type })
            }
            _ => ty,
        };
        if thread.get_type_registry().is_subtype(actual_type, expected_type) {
            Ok(bits)
        } else {
            Err(Error::from_misuse(format!("expected {ty}, found {actual_type}")))
        }
    }

    /// Interprets `bits`, which must come from Wasm code or from the heap, as a value of type `ty`.
    pub(crate) fn lift_from_bits(thread: &MutatorThread, ty: ValType, bits: ValueBits) -> Self {
        match ty {
            ValType::I32 => Self::I32(bits as i32),
            ValType::I64 => Self::I64(bits as i64),
            ValType::F32 => Self::F32(f32::from_bits(bits as u32)),
            ValType::F64 => Self::F64(f64::from_bits(bits as u64)),
            ValType::V128 => Self::V128(bits),
            ValType::Ref(ref_type) => Self::lift_reference(thread, ref_type, bits as usize),
        }
    }

    fn lift_reference(thread: &MutatorThread, ty: RefType, word: usize) -> Self {
        if word == 0 {
            return Self::Null;
        }
        if ty.heap.top() == HeapType::Func {
            // SAFETY: `word` is the address of a function record, and no function of another store can enter
            // this store.
            return Self::Func(unsafe { Func::new(&thread.store, word) });
        }
        // SAFETY: `word` is a reference, and is rooted before the next safepoint.
        match unsafe { Object::from_reference(word) } {
            Some(object) => Self::Ref(Ref(thread.store.create_handle(object))),
            // The arithmetic shift removes the tag bit and extends the sign.
            None => Self::I31(word as i32 >> 1),
        }
    }
}

/// A Rust type that a typed call can pass: `i32`, `u32`, `i64`, `u64`, `f32`, `f64`, `u128` for a `v128`, and
/// [`Val`] for any type. [`Ref`] and [`Func`], alone or in an `Option`, represent references, which each call
/// checks against the type that the function's signature declares.
///
/// Compiled code trusts the bits that these types convert to, so the trait is sealed:
///
/// ```
/// struct CustomType;
/// fn pass_value(_: impl stillpoint::WasmTy + stillpoint::WasmList) {}
/// ```
/// ```compile_fail,E0277
/// struct CustomType;
/// impl stillpoint::WasmTy for CustomType {}
/// ```
pub trait WasmTy: Sized + sealed::ValueConversion {}

/// The parameters or results of a typed call: one [`WasmTy`], or a tuple of up to ten. The trait is sealed:
///
/// ```compile_fail,E0277
/// struct CustomType;
/// impl stillpoint::WasmList for CustomType {}
/// ```
pub trait WasmList: Sized + sealed::ListMarshaling {}

pub(crate) mod sealed {
    use super::{AbiRegisters, CallArguments, Result, ValType, ValueBits};

    /// Converts one Rust value to and from the bits of a Wasm value.
    pub trait ValueConversion: Sized {
        /// The Wasm type that `Self` represents, if there is exactly one. It lets the locations of arguments and
        /// results be computed at compile time.
        const STATIC_TYPE: Option<ValType>;

        /// Returns whether `Self` can represent values of type `ty`.
        fn matches_type(ty: ValType) -> bool;

        /// Returns the value's bits. Fails if a [`Val`](super::Val) or a reference does not have type `ty`.
        fn lower_to_bits(&self, call: CallArguments, ty: ValType) -> Result<ValueBits>;

        /// Interprets `bits` as a value of type `ty`. Fails if `Self` cannot represent that value.
        fn lift_from_bits(call: CallArguments, ty: ValType, bits: ValueBits) -> Result<Self>;
    }

    /// Moves a list of Rust values to and from the argument or result locations of a call.
    pub trait ListMarshaling: Sized {
        /// Returns whether `Self` can represent a list of `types`. The other methods require this.
        fn matches_types(types: &[ValType]) -> bool;

        /// Writes each value to the location that `registers` assigns to its type.
        fn write_values(&self, call: CallArguments, registers: AbiRegisters, types: &[ValType])
        -> Result<()>;

        /// Reads each value from the location that `registers` assigns to its type.
        fn read_values(call: CallArguments, registers: AbiRegisters, types: &[ValType]) -> Result<Self>;
    }
}

/// Implements the traits for numbers. Each entry has the Wasm type, and the conversions to and from unsigned
/// bits.
macro_rules! impl_numeric_types {
    ($($rust_type:ty: $wasm_type:ident, $to_bits:expr, $from_bits:expr;)*) => {$(
        impl WasmTy for $rust_type {}

        impl sealed::ValueConversion for $rust_type {
            const STATIC_TYPE: Option<ValType> = Some(ValType::$wasm_type);

            fn matches_type(ty: ValType) -> bool {
                ty == ValType::$wasm_type
            }

            #[inline]
            fn lower_to_bits(&self, _: CallArguments, _: ValType) -> Result<ValueBits> {
                Ok(ValueBits::from($to_bits(*self)))
            }

            #[inline]
            fn lift_from_bits(_: CallArguments, _: ValType, bits: ValueBits) -> Result<Self> {
                Ok($from_bits(bits as _))
            }
        }
    )*};
}

impl_numeric_types! {
    i32: I32, i32::cast_unsigned, u32::cast_signed;
    u32: I32, u32::to_le, u32::from_le;
    i64: I64, i64::cast_unsigned, u64::cast_signed;
    u64: I64, u64::to_le, u64::from_le;
    f32: F32, f32::to_bits, f32::from_bits;
    f64: F64, f64::to_bits, f64::from_bits;
    u128: V128, u128::to_le, u128::from_le;
}

/// Implements the traits for types that convert through [`Val`]. Each entry has a predicate that selects the
/// Wasm types that the Rust type can represent, the conversion to a `Val`, and the match arms that convert
/// from one.
macro_rules! impl_reference_types {
    ($($rust_type:ty: $matches_type:expr, $to_val:expr, { $($pattern:pat => $value:expr),* };)*) => {$(
        impl WasmTy for $rust_type {}

        impl sealed::ValueConversion for $rust_type {
            const STATIC_TYPE: Option<ValType> = None;

            fn matches_type(ty: ValType) -> bool {
                $matches_type(ty)
            }

            fn lower_to_bits(&self, call: CallArguments, ty: ValType) -> Result<ValueBits> {
                Val::lower_to_bits(&$to_val(self.clone()), call.thread, ty)
            }

            fn lift_from_bits(call: CallArguments, ty: ValType, bits: ValueBits) -> Result<Self> {
                #[allow(unreachable_patterns, reason = "the pattern for `Val` matches every value")]
                match Val::lift_from_bits(call.thread, ty, bits) {
                    $($pattern => Ok($value),)*
                    other => {
                        let type_name = stringify!($rust_type);
                        Err(Error::from_misuse(format!("`{type_name}` cannot hold {other:?}")))
                    }
                }
            }
        }
    )*};
}

fn is_function_reference(ty: ValType) -> bool {
    matches!(ty, ValType::Ref(ty) if ty.heap.top() == HeapType::Func)
}

// `is_traced` holds for the reference types whose values may be heap objects.
impl_reference_types! {
    Val: |_| true, std::convert::identity, { value => value };
    Ref: ValType::is_traced, Val::Ref, { Val::Ref(reference) => reference };
    Func: is_function_reference, Val::Func, { Val::Func(function) => function };
    Option<Ref>:
        ValType::is_traced,
        |reference: Self| reference.map_or(Val::Null, Val::Ref),
        { Val::Ref(reference) => Some(reference), Val::Null => None };
    Option<Func>:
        is_function_reference,
        |function: Self| function.map_or(Val::Null, Val::Func),
        { Val::Func(function) => Some(function), Val::Null => None };
}

/// Implements the list traits for `$list`. `$pattern` both destructures and constructs it from the `$value`s.
macro_rules! impl_list {
    ($list:ty, $pattern:tt, $($name:ident $value:ident $index:tt)*) => {
        impl<$($name: WasmTy),*> WasmList for $list {}

        #[allow(unused, reason = "the empty list uses no parameter")]
        impl<$($name: WasmTy),*> sealed::ListMarshaling for $list {
            fn matches_types(types: &[ValType]) -> bool {
                matches!(*types, [$($value),*] if true $(&& $name::matches_type($value))*)
            }

            #[inline]
            fn write_values(&self, call: CallArguments, registers: AbiRegisters, types: &[ValType]) -> Result<()> {
                let $pattern = self;
                let mut assign_location = registers.create_location_assigner();
                $(
                    let ty = $name::STATIC_TYPE.unwrap_or_else(|| types[$index]);
                    let location = assign_location(ty);
                    call.write_value(location, $value.lower_to_bits(call, ty)?);
                )*
                Ok(())
            }

            #[inline]
            fn read_values(call: CallArguments, registers: AbiRegisters, types: &[ValType]) -> Result<Self> {
                let mut assign_location = registers.create_location_assigner();
                $(
                    let ty = $name::STATIC_TYPE.unwrap_or_else(|| types[$index]);
                    let bits = call.read_value(assign_location(ty));
                    let $value = $name::lift_from_bits(call, ty, bits)?;
                )*
                Ok($pattern)
            }
        }
    };
}

/// Invokes the macro `$apply` once for each arity from 0 to 10. For each element of a tuple of that arity,
/// `$apply` receives a type parameter, a variable name and an index, such as `A a 0`.
macro_rules! for_each_arity {
    ($apply:ident) => {
        $crate::api::values::for_each_arity!($apply, [] A a 0 B b 1 C c 2 D d 3 E e 4 F f 5 G g 6 H h 7 I i 8 J j 9);
    };
    ($apply:ident, [$($done:tt)*] $name:ident $value:ident $index:tt $($rest:tt)*) => {
        $apply!($($done)*);
        $crate::api::values::for_each_arity!($apply, [$($done)* $name $value $index] $($rest)*);
    };
    ($apply:ident, [$($done:tt)*]) => {
        $apply!($($done)*);
    };
}
pub(crate) use for_each_arity;

macro_rules! impl_tuple {
    ($($name:ident $value:ident $index:tt)*) => {
        impl_list!(($($name,)*), ($($value,)*), $($name $value $index)*);
    };
}

impl_list!(A, a, A a 0);
for_each_arity!(impl_tuple);
