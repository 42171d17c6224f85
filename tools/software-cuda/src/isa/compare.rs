//! Comparisons, and logic on predicates.

use super::decoder::{operation, unknown};
use super::elementwise::with_integer;
use super::{Decoded, Decoder, Operation};
use crate::machine::{ALL_LANES, Mask, Predicate, Register, Registers, Word, mask_of, per_lane};
use crate::number::Format;
use crate::ptx::Type;

// A comparison is the set of these relations for which it holds.
const LESS: u8 = 1;
const EQUAL: u8 = 2;
const GREATER: u8 = 4;
const UNORDERED: u8 = 8;

const COMPARISONS: [(&str, u8); 18] = [
    ("eq", EQUAL),
    ("ne", LESS | GREATER),
    ("lt", LESS),
    ("le", LESS | EQUAL),
    ("gt", GREATER),
    ("ge", GREATER | EQUAL),
    ("lo", LESS),
    ("ls", LESS | EQUAL),
    ("hi", GREATER),
    ("hs", GREATER | EQUAL),
    ("equ", UNORDERED | EQUAL),
    ("neu", UNORDERED | LESS | GREATER),
    ("ltu", UNORDERED | LESS),
    ("leu", UNORDERED | LESS | EQUAL),
    ("gtu", UNORDERED | GREATER),
    ("geu", UNORDERED | GREATER | EQUAL),
    ("num", LESS | EQUAL | GREATER),
    ("nan", UNORDERED),
];

type Connective = fn(Mask, Mask) -> Mask;
const CONNECTIVES: [(&str, Connective); 3] = [("and", |a, b| a & b), ("or", |a, b| a | b), ("xor", |a, b| a ^ b)];

/// Gives the lanes in which a comparison holds. For a pair the second mask is that of the upper halves, and otherwise
/// it is the complement of the first.
type Test = Box<dyn Fn(&Registers) -> [Mask; 2] + Send + Sync>;

#[inline(always)]
fn holds<T: PartialOrd>(relations: u8, a: &[T], b: &[T]) -> Mask {
    let less = mask_of(|lane| a[lane] < b[lane]);
    let equal = mask_of(|lane| a[lane] == b[lane]);
    let greater = mask_of(|lane| a[lane] > b[lane]);
    let cases = [(LESS, less), (EQUAL, equal), (GREATER, greater), (UNORDERED, !(less | equal | greater))];
    cases.iter().fold(0, |mask, &(relation, lanes)| if relations & relation == 0 { mask } else { mask | lanes })
}

fn f32_test(relations: u8, [a, b]: [Register; 2]) -> Test {
    Box::new(move |registers| {
        let mask = holds(relations, &registers.read::<f32>(a), &registers.read::<f32>(b));
        [mask, !mask]
    })
}

/// Integers are always ordered, so each comparison is one of two tests or its complement.
fn integer_test<T: Word + Ord>(relations: u8, [a, b]: [Register; 2]) -> Decoded<Test> {
    fn test<T: Word>(
        a: Register,
        b: Register,
        inversion: Mask,
        f: impl Fn(&T, &T) -> bool + Send + Sync + 'static,
    ) -> Test {
        Box::new(move |registers| {
            let (a, b) = (registers.read::<T>(a), registers.read::<T>(b));
            let mask = mask_of(|lane| f(&a[lane], &b[lane])) ^ inversion;
            [mask, !mask]
        })
    }
    let (basic, inversion) =
        if relations.count_ones() == 2 { (relations ^ (LESS | EQUAL | GREATER), ALL_LANES) } else { (relations, 0) };
    match basic {
        LESS => Ok(test(a, b, inversion, T::lt)),
        GREATER => Ok(test(b, a, inversion, T::lt)),
        EQUAL => Ok(test(a, b, inversion, T::eq)),
        _ => unknown(),
    }
}

fn float_test(relations: u8, sources: [Register; 2], (format, count): (Format, u32), flushes: bool) -> Test {
    Box::new(move |registers| {
        let sources = sources.map(|source| registers.read::<u64>(source));
        let at = |shift: u32| {
            let values = sources.each_ref().map(|codes| per_lane(|lane| format.decode(codes[lane] >> shift)));
            let [a, b] = if flushes { values.map(|all| all.map(|value| format.flush(value))) } else { values };
            holds(relations, &a, &b)
        };
        let first = at(0);
        [first, if count == 2 { at(format.bits) } else { !first }]
    })
}

pub fn compare(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let (Some(ty), Some(relations)) = (d.types().last().copied(), d.choice(&COMPARISONS)) else { return unknown() };
    let (sources, flushes) = ([d.source(1, ty)?, d.source(2, ty)?], d.has("ftz"));
    let test = match ty.floats() {
        Some((Format::F32, _)) if !flushes => f32_test(relations, sources),
        Some(floats) => float_test(relations, sources, floats, flushes),
        None => with_integer!(ty, T => integer_test::<T>(relations, sources))?,
    };
    let test = match d.choice(&CONNECTIVES) {
        Some(connect) => {
            let other = d.predicate(3)?;
            Box::new(move |registers: &Registers| test(registers).map(|mask| connect(mask, registers.test(other))))
        }
        None => test,
    };
    if d.opcode() == "set" {
        return set(d, test, matches!(ty, Type::FloatPair(_)));
    }
    let targets = [d.as_predicate(d.first_result()?)?, d.second_result()?];
    operation(move |warp, _, active| {
        let masks = test(&warp.registers);
        targets.into_iter().zip(masks).for_each(|(target, mask)| warp.registers.set(target, active, mask));
        Ok(())
    })
}

/// Truth is 1 in a float, and all ones in an integer.
fn set(d: &mut Decoder<'_>, test: Test, is_pair: bool) -> Decoded<Operation> {
    let truth = match d.ty(0)?.floats() {
        Some((format, _)) => format.nearest(1.0) as u32,
        None if is_pair => u16::MAX.into(),
        None => u32::MAX,
    };
    let (target, upper_truth) = (d.target(0)?, if is_pair { truth << 16 } else { 0 });
    operation(move |warp, _, active| {
        let [lower, upper] = test(&warp.registers);
        let results = per_lane(|lane| (lower >> lane & 1) * truth + (upper >> lane & 1) * upper_truth);
        warp.registers.write(target, active, results);
        Ok(())
    })
}

type Class = fn(f64, Format) -> bool;

pub fn classify(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let ty = d.ty(0)?;
    let Some((format, 1)) = ty.floats() else { return unknown() };
    let classes: [(_, Class); 6] = [
        ("finite", |value, _| value.is_finite()),
        ("infinite", |value, _| value.is_infinite()),
        ("number", |value, _| !value.is_nan()),
        ("notanumber", |value, _| value.is_nan()),
        ("normal", |value, format| value.is_finite() && format.flush(value) == value),
        ("subnormal", |value, format| value.is_finite() && format.flush(value) != value),
    ];
    let Some(is_member) = d.choice(&classes) else { return unknown() };
    let (target, source) = (d.predicate(0)?, d.source(1, ty)?);
    operation(move |warp, _, active| {
        let codes = warp.registers.read::<u64>(source);
        warp.registers.set(target, active, mask_of(|lane| is_member(format.decode(codes[lane]), format)));
        Ok(())
    })
}

pub fn logic(d: &mut Decoder<'_>) -> Decoded<Operation> {
    let (target, a) = (d.predicate(0)?, d.predicate(1)?);
    let (connect, b): (Connective, _) = match CONNECTIVES.iter().find(|(name, _)| *name == d.opcode()) {
        Some(&(_, connect)) => (connect, d.predicate(2)?),
        None if d.opcode() == "not" => (|a, _| a ^ ALL_LANES, Predicate::FALSE),
        None => (|a, _| a, Predicate::FALSE),
    };
    operation(move |warp, _, active| {
        warp.registers.set(target, active, connect(warp.registers.test(a), warp.registers.test(b)));
        Ok(())
    })
}
