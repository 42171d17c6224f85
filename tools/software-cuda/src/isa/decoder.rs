//! An instruction that is being decoded, and its modifiers.

use super::Layout;
use crate::machine::{Block, Manner, Mask, Outcome, Warp};
use crate::number::Rounding;
use crate::ptx::{Instruction, Operand, Space, Symbol, Target, Type};

/// The error says why the instruction cannot be run.
pub type Decoded<T> = Result<T, String>;
/// This is never called with an empty mask.
pub type Operation = Box<dyn Fn(&mut Warp, &mut Block<'_>, Mask) -> Outcome + Send + Sync>;

pub fn operation(
    execute: impl Fn(&mut Warp, &mut Block<'_>, Mask) -> Outcome + Send + Sync + 'static,
) -> Decoded<Operation> {
    Ok(Box::new(execute))
}

pub fn unknown<T>() -> Decoded<T> {
    Err("this instruction is not modelled".into())
}

pub struct Decoder<'a> {
    opcode: &'a str,
    /// The modifiers that nothing has asked about yet.
    modifiers: Vec<&'a str>,
    types: Vec<Type>,
    target: Target,
    pub operands: &'a [Operand<Symbol>],
    pub layout: &'a mut Layout,
    /// The ticks by which the instruction advances the virtual clock.
    pub cost: u32,
}

impl<'a> Decoder<'a> {
    pub fn new(instruction: &'a Instruction<'a, Symbol>, target: Target, layout: &'a mut Layout) -> Self {
        let (mut modifiers, mut types) = (Vec::new(), Vec::new());
        for part in instruction.mnemonic.split('.').skip(1) {
            match Type::named(part) {
                Some(ty) => types.push(ty),
                None => modifiers.push(part),
            }
        }
        Self {
            opcode: instruction.opcode(),
            modifiers,
            types,
            target,
            operands: &instruction.operands,
            layout,
            cost: 1,
        }
    }

    pub fn opcode(&self) -> &'a str {
        self.opcode
    }

    pub fn types(&self) -> &[Type] {
        &self.types
    }

    pub fn ty(&self, index: usize) -> Decoded<Type> {
        self.types.get(index).copied().ok_or_else(|| "this instruction is not modelled with so few types".into())
    }

    /// Consumes the first modifier that `meaning` knows.
    pub fn take<T>(&mut self, meaning: impl Fn(&str) -> Option<T>) -> Option<T> {
        let (index, found) = self.modifiers.iter().enumerate().find_map(|(index, it)| Some((index, meaning(it)?)))?;
        self.modifiers.remove(index);
        Some(found)
    }

    pub fn has(&mut self, modifier: &str) -> bool {
        self.one_of(&[modifier]).is_some()
    }

    pub fn one_of<'n>(&mut self, names: &[&'n str]) -> Option<&'n str> {
        self.take(|modifier| names.iter().copied().find(|&name| name == modifier))
    }

    pub fn choice<T: Copy>(&mut self, meanings: &[(&str, T)]) -> Option<T> {
        self.take(|modifier| meanings.iter().find(|(name, _)| *name == modifier).map(|&(_, meaning)| meaning))
    }

    /// Consumes modifiers that change nothing in this model.
    pub fn allow(&mut self, names: &[&str]) {
        self.modifiers.retain(|modifier| !names.contains(modifier));
    }

    pub fn allow_any(&mut self) {
        self.modifiers.clear();
    }

    /// Consumes what concerns only the caches. Says whether the last operand is then a cache policy.
    pub fn cache_hints(&mut self) -> bool {
        let has_policy = self.has("L2::cache_hint");
        self.allow(&["nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"]);
        self.modifiers.retain(|modifier| !modifier.starts_with("L1::") && !modifier.starts_with("L2::"));
        has_policy
    }

    /// Consumes a memory order and its scope. Execution is sequentially consistent, so they only excuse races.
    pub fn memory_order(&mut self) -> Manner {
        self.allow(&["weak", "cta", "cluster", "gpu", "sys"]);
        let order = self.one_of(&["volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]);
        if order.is_some() { Manner::Strong } else { Manner::Plain }
    }

    pub fn space(&mut self) -> Space {
        let space = self.take(|modifier| match modifier {
            "global" | "const" => Some(Space::Global),
            "shared" | "shared::cta" | "shared::cluster" => Some(Space::Shared),
            "local" => Some(Space::Local),
            "param" | "param::entry" | "param::func" => Some(Space::Parameter),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    pub fn rounding(&mut self) -> Option<Rounding> {
        use Rounding::*;
        self.choice(&[("rn", NearestEven), ("rna", NearestAway), ("rz", TowardZero), ("rm", Down), ("rp", Up)])
    }

    pub fn vector_length(&mut self) -> usize {
        self.choice(&[("v2", 2), ("v4", 4), ("v8", 8)]).unwrap_or(1)
    }

    pub fn needs(&self, capability: u32) -> Decoded<()> {
        if self.target.capability >= capability { Ok(()) } else { Err(format!("this needs sm_{capability} or later")) }
    }

    pub fn needs_hopper(&self) -> Decoded<()> {
        let is_hopper = self.target == Target { capability: 90, is_specific: true };
        if is_hopper { Ok(()) } else { Err("this needs sm_90a".into()) }
    }

    pub fn needs_specific_target(&self) -> Decoded<()> {
        if self.target.is_specific { Ok(()) } else { Err("this needs a target such as sm_90a".into()) }
    }

    pub fn finish(&self) -> Decoded<()> {
        self.modifiers.first().map_or(Ok(()), |modifier| Err(format!("the modifier .{modifier} is not modelled here")))
    }
}
