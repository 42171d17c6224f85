//! The syntax tree of a module. It borrows its names from the text.

use super::Type;

#[derive(Debug)]
pub struct SyntaxError {
    pub line: u32,
    pub reason: String,
}

#[derive(Default)]
pub struct Module<'a> {
    /// The version of the instruction set, so 8.7 is 87.
    pub version: u32,
    pub target: Target,
    pub variables: Vec<Variable<'a>>,
    pub functions: Vec<Function<'a>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Target {
    pub capability: u32,
    /// Whether the target has a suffix, as `sm_90a` does. Its code then runs on no later card.
    pub is_specific: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Shared,
    Local,
    Parameter,
}

pub struct Variable<'a> {
    pub name: &'a str,
    pub space: Space,
    pub alignment: usize,
    /// This is 0 for an array with no length, which is how dynamic shared memory is declared.
    pub bytes: usize,
    pub initial: Vec<u8>,
}

#[derive(Default)]
pub struct Function<'a> {
    pub name: &'a str,
    pub is_kernel: bool,
    pub results: Vec<Variable<'a>>,
    pub parameters: Vec<Variable<'a>>,
    pub most_threads: Option<u32>,
    pub required_block: Option<[u32; 3]>,
    pub body: Vec<Statement<'a>>,
}

pub enum Statement<'a> {
    /// With a count, this declares `name0`, `name1` and so on.
    Register {
        name: &'a str,
        ty: Type,
        count: Option<usize>,
    },
    Variable(Variable<'a>),
    Label(&'a str),
    BranchTargets {
        name: &'a str,
        labels: Vec<Operand<&'a str>>,
    },
    Instruction(Instruction<'a, &'a str>),
    Scope(Vec<Statement<'a>>),
}

/// `Name` is text until the linker replaces it with what it stands for.
pub struct Instruction<'a, Name> {
    pub line: u32,
    pub guard: Option<Operand<Name>>,
    /// The opcode with its modifiers, such as `ld.global.f32`.
    pub mnemonic: &'a str,
    pub operands: Vec<Operand<Name>>,
}

impl<'a, Name> Instruction<'a, Name> {
    pub fn opcode(&self) -> &'a str {
        self.mnemonic.split_once('.').map_or(self.mnemonic, |(opcode, _)| opcode)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operand<Name> {
    /// A name, and an offset that is added to it.
    Named(Name, i64),
    Negated(Name),
    Integer(i64),
    /// The bits of an f32, which are kept as they are since a NaN's may matter.
    Single(u32),
    Double(f64),
    /// The `_` that discards a result.
    Sink,
    /// A list in braces or parentheses, or the two results of `a|b`.
    List(Vec<Self>),
    /// A list in brackets.
    Address(Vec<Self>),
}

impl<Name: Copy> Operand<Name> {
    pub fn try_map<New, E>(&self, change: &impl Fn(Name) -> Result<New, E>) -> Result<Operand<New>, E> {
        let each = |items: &[Self]| items.iter().map(|item| item.try_map(change)).collect::<Result<_, E>>();
        Ok(match self {
            Self::Named(name, offset) => Operand::Named(change(*name)?, *offset),
            Self::Negated(name) => Operand::Negated(change(*name)?),
            Self::Integer(value) => Operand::Integer(*value),
            Self::Single(bits) => Operand::Single(*bits),
            Self::Double(value) => Operand::Double(*value),
            Self::Sink => Operand::Sink,
            Self::List(items) => Operand::List(each(items)?),
            Self::Address(items) => Operand::Address(each(items)?),
        })
    }

    pub fn for_each_name(&self, visit: &mut impl FnMut(Name)) {
        match self {
            Self::Named(name, _) | Self::Negated(name) => visit(*name),
            Self::List(items) | Self::Address(items) => items.iter().for_each(|item| item.for_each_name(visit)),
            _ => {}
        }
    }

    /// The items of a list, or else the operand alone.
    pub fn items(&self) -> &[Self] {
        match self {
            Self::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }
}
