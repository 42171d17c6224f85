//! Finds the registers that live within one basic block, so that they can share rows.

use super::flow::Position;
use crate::ptx::{Operand, Program, Symbol};

#[derive(Clone, Copy)]
struct Life {
    first: usize,
    last: usize,
    is_temporary: bool,
}

/// Both lists hold an instruction's index and a register, in order.
pub struct Temporaries {
    births: Vec<(usize, usize)>,
    deaths: Vec<(usize, usize)>,
}

impl Temporaries {
    pub fn of(program: &Program<'_>, positions: &[Position], is_excluded: impl Fn(usize) -> bool) -> Self {
        let mut lives: Vec<Option<Life>> = vec![None; program.registers.len()];
        let mut block_start = 0;
        for (index, instruction) in program.instructions.iter().enumerate() {
            if positions[index].starts_block {
                block_start = index;
            }
            // Sources come first, so a register that an instruction both reads and writes is first seen as read.
            for (nth, operand) in instruction.operands.iter().enumerate().rev() {
                let overwrites = nth == 0 && instruction.guard.is_none() && !matches!(operand, Operand::Address(_));
                let defines = overwrites && !matches!(instruction.opcode(), "bar" | "barrier" | "brx" | "nanosleep");
                operand.for_each_name(&mut |symbol| {
                    if let Symbol::Register(register) = symbol {
                        let life =
                            lives[register].get_or_insert(Life { first: index, last: index, is_temporary: defines });
                        life.last = index;
                        life.is_temporary &= life.first >= block_start;
                    }
                });
            }
        }

        let (mut births, mut deaths) = (Vec::new(), Vec::new());
        for (register, life) in lives.into_iter().enumerate() {
            if let Some(life) = life.filter(|life| life.is_temporary && !is_excluded(register)) {
                births.push((life.first, register));
                deaths.push((life.last, register));
            }
        }
        births.sort_unstable();
        deaths.sort_unstable();
        Self { births, deaths }
    }

    pub fn born_at(&self, index: usize) -> impl Iterator<Item = usize> {
        registers_at(&self.births, index)
    }

    pub fn dead_after(&self, index: usize) -> impl Iterator<Item = usize> {
        registers_at(&self.deaths, index)
    }
}

fn registers_at(events: &[(usize, usize)], index: usize) -> impl Iterator<Item = usize> {
    let later = &events[events.partition_point(|&(at, _)| at < index)..];
    later.iter().take_while(move |&&(at, _)| at == index).map(|&(_, register)| register)
}
