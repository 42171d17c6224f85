//! Flattens a kernel: inlines its calls, places its variables and resolves its names.

use std::collections::HashMap;
use std::ops::Range;

use super::lexer::Parsed;
use super::syntax::Statement;
use super::{Function, Instruction, Module, Operand, SHARED_BASE, Space, Special, Symbol, SyntaxError, Type, Variable};

/// Calls that nest deeper than this are taken for recursion, which cannot be inlined.
const DEEPEST_CALL: usize = 16;

#[derive(Default)]
pub struct Program<'a> {
    /// The last one is always `exit`. The operands of `brx` are its index and then its labels.
    pub instructions: Vec<Instruction<'a, Symbol>>,
    /// The index of the instruction after each label.
    pub labels: Vec<usize>,
    pub registers: Vec<Type>,
    pub parameters: Vec<Range<usize>>,
    pub local_bytes: usize,
    /// This includes the padding that aligns dynamic shared memory.
    pub static_shared_bytes: usize,
}

/// `globals` has the address of each of the module's variables in global memory.
pub fn link<'a>(module: &Module<'a>, kernel: &Function<'a>, globals: &HashMap<&str, u64>) -> Parsed<Program<'a>> {
    let mut linker =
        Linker { module, program: Program::default(), scopes: Vec::new(), returns: Vec::new(), dynamic_alignment: 1 };
    let mut outermost = Scope::default();
    for variable in &module.variables {
        let global = globals.get(variable.name).map(|&address| Symbol::Variable(Space::Global, address));
        outermost.names.insert(variable.name, global.unwrap_or_else(|| linker.place(variable)));
    }
    let mut parameter_bytes = 0;
    for parameter in &kernel.parameters {
        let start = append(&mut parameter_bytes, parameter);
        linker.program.parameters.push(start..parameter_bytes);
        outermost.names.insert(parameter.name, Symbol::Variable(Space::Parameter, start as u64));
    }
    linker.scope(outermost, &kernel.body)?;

    let mut program = linker.program;
    program.instructions.push(Instruction { line: 0, guard: None, mnemonic: "exit", operands: Vec::new() });
    program.static_shared_bytes = program.static_shared_bytes.next_multiple_of(linker.dynamic_alignment);
    Ok(program)
}

/// Makes room for a variable after `bytes` others, and gives its offset.
fn append(bytes: &mut usize, variable: &Variable<'_>) -> usize {
    let start = bytes.next_multiple_of(variable.alignment);
    *bytes = start + variable.bytes;
    start
}

#[derive(Default)]
struct Scope<'a> {
    names: HashMap<&'a str, Symbol>,
    /// The registers that were declared together, as by `%r<9>`.
    numbered: HashMap<&'a str, Range<usize>>,
    branch_targets: HashMap<&'a str, Vec<Operand<&'a str>>>,
}

impl Scope<'_> {
    fn find(&self, name: &str) -> Option<Symbol> {
        let stem = name.trim_end_matches(|last: char| last.is_ascii_digit());
        let numbered = || self.numbered.get(stem)?.clone().nth(name[stem.len()..].parse().ok()?);
        numbered().map(Symbol::Register).or_else(|| self.names.get(name).copied())
    }
}

struct Linker<'m, 'a> {
    module: &'m Module<'a>,
    program: Program<'a>,
    scopes: Vec<Scope<'a>>,
    /// The label after each call that is being inlined.
    returns: Vec<usize>,
    dynamic_alignment: usize,
}

impl<'a> Linker<'_, 'a> {
    /// The arguments and results of calls lie in local memory.
    fn place(&mut self, variable: &Variable<'_>) -> Symbol {
        if variable.space != Space::Shared {
            Symbol::Variable(Space::Local, append(&mut self.program.local_bytes, variable) as u64)
        } else if variable.bytes > 0 {
            let offset = append(&mut self.program.static_shared_bytes, variable);
            Symbol::Variable(Space::Shared, (SHARED_BASE + offset) as u64)
        } else {
            self.dynamic_alignment = self.dynamic_alignment.max(variable.alignment);
            Symbol::DynamicShared
        }
    }

    fn new_label(&mut self) -> usize {
        self.program.labels.push(0);
        self.program.labels.len() - 1
    }

    fn place_label(&mut self, label: usize) {
        self.program.labels[label] = self.program.instructions.len();
    }

    fn resolve(&self, name: &str) -> Result<Symbol, String> {
        let declared = self.scopes.iter().rev().find_map(|scope| scope.find(name));
        declared.or_else(|| Special::named(name).map(Symbol::Special)).ok_or_else(|| format!("`{name}` is unknown"))
    }

    fn resolve_all(&self, operands: &[Operand<&str>]) -> Result<Vec<Operand<Symbol>>, String> {
        operands.iter().map(|operand| operand.try_map(&|name| self.resolve(name))).collect()
    }

    fn scope(&mut self, mut scope: Scope<'a>, statements: &[Statement<'a>]) -> Parsed<()> {
        statements.iter().for_each(|statement| self.declare(&mut scope, statement));
        self.scopes.push(scope);
        for statement in statements {
            match statement {
                Statement::Scope(inner) => self.scope(Scope::default(), inner)?,
                Statement::Label(name) => {
                    if let Ok(Symbol::Label(label)) = self.resolve(name) {
                        self.place_label(label);
                    }
                }
                Statement::Instruction(call) if call.opcode() == "call" => self.inline(call)?,
                Statement::Instruction(instruction) => {
                    let line = instruction.line;
                    let linked = self.instruction(instruction).map_err(|reason| SyntaxError { line, reason })?;
                    self.program.instructions.push(linked);
                }
                _ => {}
            }
        }
        self.scopes.pop();
        Ok(())
    }

    fn declare(&mut self, scope: &mut Scope<'a>, statement: &Statement<'a>) {
        match *statement {
            Statement::Register { name, ty, count } => {
                let first = self.program.registers.len();
                self.program.registers.resize(first + count.unwrap_or(1), ty);
                match count {
                    Some(count) => _ = scope.numbered.insert(name, first..first + count),
                    None => _ = scope.names.insert(name, Symbol::Register(first)),
                }
            }
            Statement::Variable(ref variable) => _ = scope.names.insert(variable.name, self.place(variable)),
            Statement::Label(name) => _ = scope.names.insert(name, Symbol::Label(self.new_label())),
            Statement::BranchTargets { name, ref labels } => _ = scope.branch_targets.insert(name, labels.clone()),
            Statement::Instruction(_) | Statement::Scope(_) => {}
        }
    }

    fn instruction(&self, written: &Instruction<'a, &'a str>) -> Result<Instruction<'a, Symbol>, String> {
        let guard = self.resolve_all(written.guard.as_slice())?.pop();
        let (mnemonic, operands) = match (written.opcode(), &written.operands[..], self.returns.last()) {
            ("ret", _, Some(&label)) => ("bra", vec![Operand::Named(Symbol::Label(label), 0)]),
            ("ret", _, None) => ("exit", Vec::new()),
            ("brx", [index, Operand::Named(table, _)], _) => {
                let labels = self.scopes.iter().rev().find_map(|scope| scope.branch_targets.get(table));
                let labels = labels.ok_or_else(|| format!("`{table}` is unknown"))?;
                (written.mnemonic, self.resolve_all(&[index.items(), labels].concat())?)
            }
            (_, operands, _) => (written.mnemonic, self.resolve_all(operands)?),
        };
        Ok(Instruction { line: written.line, guard, mnemonic, operands })
    }

    fn inline(&mut self, call: &Instruction<'a, &'a str>) -> Parsed<()> {
        let error = |reason| SyntaxError { line: call.line, reason };
        let (name, actuals): (_, Vec<_>) = match &call.operands[..] {
            [Operand::List(results), Operand::Named(name, _), rest @ ..] => {
                (name, results.iter().chain(rest.iter().flat_map(Operand::items)).collect())
            }
            [Operand::Named(name, _), rest @ ..] => (name, rest.iter().flat_map(Operand::items).collect()),
            _ => return Err(error("the call names no function".into())),
        };
        let callee = self.module.functions.iter().find(|function| function.name == *name);
        let callee = callee.ok_or_else(|| error(format!("the module does not define `{name}`")))?;
        if call.guard.is_some() || self.returns.len() == DEEPEST_CALL {
            return Err(error("guarded and recursive calls are not modelled".into()));
        }

        let mut scope = Scope::default();
        for (formal, actual) in callee.results.iter().chain(&callee.parameters).zip(actuals) {
            let Operand::Named(actual, _) = actual else {
                return Err(error("an argument is not a `.param` variable".into()));
            };
            scope.names.insert(formal.name, self.resolve(actual).map_err(error)?);
        }
        let after = self.new_label();
        self.returns.push(after);
        self.scope(scope, &callee.body)?;
        self.returns.pop();
        self.place_label(after);
        Ok(())
    }
}
