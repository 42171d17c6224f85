//! Decodes every instruction of a kernel, whether or not it will ever run.

use std::collections::HashMap;
use std::sync::Arc;

use super::temporaries::Temporaries;
use super::{Action, Kernel, Step, flow};
use crate::isa::{Decoded, Decoder, Layout, WgmmaRegisters, decode};
use crate::machine::Predicate;
use crate::ptx::{Function, Instruction, Module, Program, Symbol, SyntaxError, Type, link};

/// `globals` has the address of each of the module's variables in global memory.
pub fn build(
    text: &Arc<str>,
    module: &Module<'_>,
    function: &Function<'_>,
    globals: &HashMap<&str, u64>,
) -> Result<Kernel, SyntaxError> {
    let program = link(module, function, globals)?;
    let (positions, watched) = (flow::positions(&program), WgmmaRegisters::of(&program));
    let temporaries = Temporaries::of(&program, &positions, |register| watched.contains(register));
    let (mut layout, mut steps) = (Layout::new(&program), Vec::new());

    for (index, (instruction, &position)) in program.instructions.iter().zip(&positions).enumerate() {
        temporaries.born_at(index).for_each(|register| layout.begin_temporary(register));
        let (mut d, line) = (Decoder::new(instruction, module.target, &mut layout), instruction.line);
        let (guard, action) =
            guarded_action(&mut d, instruction, &program, &watched).map_err(|reason| SyntaxError { line, reason })?;
        steps.push(Step { guard, action, line, cost: d.cost, position });
        temporaries.dead_after(index).for_each(|register| layout.end_temporary(register));
    }
    Ok(Kernel {
        name: function.name.into(),
        text: text.clone(),
        steps,
        layout,
        parameters: program.parameters,
        local_bytes: program.local_bytes,
        static_shared_bytes: program.static_shared_bytes,
        most_threads: function.most_threads,
        required_block: function.required_block,
    })
}

fn guarded_action(
    d: &mut Decoder<'_>,
    instruction: &Instruction<'_, Symbol>,
    program: &Program<'_>,
    watched: &WgmmaRegisters,
) -> Decoded<(Predicate, Action)> {
    let guard = instruction.guard.as_ref().map_or(Ok(Predicate::TRUE), |guard| d.as_predicate(guard))?;
    let destination = |d: &Decoder<'_>, index| d.label(index).map(|label| program.labels[label]);
    let action = match d.opcode() {
        "exit" => Action::Exit,
        "bra" => Action::Branch(destination(d, 0)?),
        "brx" => {
            let destinations = (1..d.operands.len()).map(|index| destination(d, index)).collect::<Decoded<_>>()?;
            Action::Switch(d.source(0, Type::U32)?, destinations)
        }
        _ => {
            let operation = decode(d)?;
            Action::Run(watched.watch(instruction, d, operation)?)
        }
    };
    Ok((guard, action))
}
