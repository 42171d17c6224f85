//! Watches how other instructions use the registers that a `wgmma` may own. Only those instructions pay for it.

use std::collections::HashSet;

use crate::isa::decoder::operation;
use crate::isa::{Decoded, Decoder, Operation};
use crate::ptx::{Instruction, Operand, Program, Symbol};

/// The registers in the fragments of any `wgmma`, and those that they are moved to.
pub struct WgmmaRegisters(HashSet<usize>);

fn register_of(operand: &Operand<Symbol>) -> Option<usize> {
    if let Operand::Named(Symbol::Register(register), 0) = *operand { Some(register) } else { None }
}

/// The target and the source of a move between whole registers. A literal source is `None`.
fn plain_move(instruction: &Instruction<'_, Symbol>) -> Option<(usize, Option<usize>)> {
    match (instruction.opcode(), &instruction.operands[..]) {
        (_, [_, Operand::List(_)]) => None,
        ("mov", [target, source]) => Some((register_of(target)?, register_of(source))),
        _ => None,
    }
}

impl WgmmaRegisters {
    pub fn of(program: &Program<'_>) -> Self {
        let operands = program.instructions.iter().filter(|it| it.opcode() == "wgmma").flat_map(|it| &it.operands);
        let fragments = operands.filter(|operand| matches!(operand, Operand::List(_)));
        let mut watched: HashSet<_> = fragments.flat_map(Operand::items).filter_map(register_of).collect();
        let mut known = 0;
        while known < watched.len() {
            known = watched.len();
            for (target, source) in program.instructions.iter().filter_map(plain_move) {
                if source.is_some_and(|source| watched.contains(&source)) {
                    watched.insert(target);
                }
            }
        }
        Self(watched)
    }

    pub fn contains(&self, register: usize) -> bool {
        self.0.contains(&register)
    }

    /// Adds the checks to an instruction, if it needs any.
    pub fn watch(
        &self,
        instruction: &Instruction<'_, Symbol>,
        d: &mut Decoder<'_>,
        inner: Operation,
    ) -> Decoded<Operation> {
        if self.0.is_empty() || instruction.opcode() == "wgmma" {
            return Ok(inner);
        }
        let mut rows_of = |register| d.as_target(&Operand::Named(Symbol::Register(register), 0));
        if let Some((target, source)) = plain_move(instruction).filter(|&(target, _)| self.contains(target)) {
            let (target, source) = (rows_of(target)?, source.filter(|&it| self.contains(it)).map(rows_of).transpose()?);
            return operation(move |warp, block, active| {
                warp.wgmma.rename(target, source);
                inner(warp, block, active)
            });
        }

        let mut uses = Vec::new();
        for (index, operand) in instruction.operands.iter().enumerate() {
            for register in operand.items().iter().filter_map(register_of).filter(|&it| self.contains(it)) {
                uses.push((rows_of(register)?, index == 0));
            }
        }
        if uses.is_empty() {
            return Ok(inner);
        }
        operation(move |warp, block, active| {
            uses.iter().try_for_each(|&(register, is_written)| warp.wgmma.touch(register, is_written))?;
            inner(warp, block, active)
        })
    }
}
