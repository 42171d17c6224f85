//! Parses declarations, statements and operands.

use super::lexer::{Lexer, Parsed};
use super::syntax::Statement;
use super::{Instruction, Operand, Space, Type, Variable};

/// The statements after an opening brace, up to and including its closing one.
pub fn scope<'a>(lexer: &mut Lexer<'a>) -> Parsed<Vec<Statement<'a>>> {
    let mut statements = Vec::new();
    while !lexer.accept("}") {
        match lexer.peek() {
            ";" => _ = lexer.take(),
            ".loc" => lexer.skip_line(),
            ".pragma" => lexer.skip_past(";")?,
            ".reg" => statements.extend(registers(lexer)?),
            ".local" | ".shared" | ".param" => statements.push(Statement::Variable(variable(lexer)?)),
            "{" => {
                lexer.take();
                statements.push(Statement::Scope(scope(lexer)?));
            }
            _ => statements.push(label_or_instruction(lexer)?),
        }
    }
    Ok(statements)
}

fn type_directive(lexer: &mut Lexer<'_>) -> Parsed<Type> {
    let ty = lexer.peek().strip_prefix('.').and_then(Type::named).ok_or_else(|| lexer.unexpected("a type"))?;
    lexer.take();
    Ok(ty)
}

fn registers<'a>(lexer: &mut Lexer<'a>) -> Parsed<Vec<Statement<'a>>> {
    lexer.take();
    let ty = type_directive(lexer)?;
    lexer.list(";", |lexer| {
        let (name, mut count) = (lexer.word()?, None);
        if lexer.accept("<") {
            count = Some(lexer.integer()? as usize);
            lexer.expect(">")?;
        }
        Ok(Statement::Register { name, ty, count })
    })
}

pub fn variable<'a>(lexer: &mut Lexer<'a>) -> Parsed<Variable<'a>> {
    let space = match lexer.peek() {
        ".global" | ".const" => Space::Global,
        ".shared" => Space::Shared,
        ".local" => Space::Local,
        ".param" => Space::Parameter,
        _ => return Err(lexer.unexpected("a declaration")),
    };
    lexer.take();
    let alignment = if lexer.accept(".align") { lexer.integer()? as usize } else { 1 };
    let element = type_directive(lexer)?.bytes();
    // These describe what a pointer points to, and not the pointer itself.
    while lexer.peek().starts_with('.') {
        if lexer.take() == ".align" {
            lexer.integer()?;
        }
    }
    let (name, mut bytes) = (lexer.word()?, element);
    while lexer.accept("[") {
        bytes *= lexer.list("]", Lexer::integer)?.first().map_or(0, |&length| length as usize);
    }
    let initial = if lexer.accept("=") { initialiser(lexer, element)? } else { Vec::new() };
    Ok(Variable { name, space, alignment: alignment.max(element), bytes: bytes.max(initial.len()), initial })
}

fn initialiser(lexer: &mut Lexer<'_>, element: usize) -> Parsed<Vec<u8>> {
    let mut bytes = Vec::new();
    for item in operand(lexer)?.items() {
        let bits = match *item {
            Operand::Integer(value) => value as u128,
            Operand::Single(bits) => bits.into(),
            Operand::Double(value) if element == 8 => value.to_bits().into(),
            _ => return Err(lexer.unexpected("only literals in the initialiser before this")),
        };
        bytes.extend(&bits.to_le_bytes()[..element]);
    }
    Ok(bytes)
}

fn label_or_instruction<'a>(lexer: &mut Lexer<'a>) -> Parsed<Statement<'a>> {
    let line = lexer.line();
    let guard = if lexer.accept("@") { Some(operand(lexer)?) } else { None };
    let word = lexer.word()?;
    if !lexer.accept(":") {
        let operands = lexer.list(";", operand)?;
        Ok(Statement::Instruction(Instruction { line, guard, mnemonic: word, operands }))
    } else if lexer.accept(".branchtargets") {
        Ok(Statement::BranchTargets { name: word, labels: lexer.list(";", operand)? })
    } else {
        Ok(Statement::Label(word))
    }
}

fn operand<'a>(lexer: &mut Lexer<'a>) -> Parsed<Operand<&'a str>> {
    let first = if lexer.accept("{") {
        Operand::List(lexer.list("}", operand)?)
    } else if lexer.accept("(") {
        Operand::List(lexer.list(")", operand)?)
    } else if lexer.accept("[") {
        Operand::Address(lexer.list("]", operand)?)
    } else if lexer.accept("!") {
        Operand::Negated(lexer.word()?)
    } else if lexer.accept("_") {
        Operand::Sink
    } else if lexer.peek().starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
        literal(lexer)?
    } else {
        let name = lexer.word()?;
        let has_offset = lexer.accept("+") || lexer.peek() == "-";
        Operand::Named(name, if has_offset { lexer.integer()? } else { 0 })
    };
    Ok(if lexer.accept("|") { Operand::List(vec![first, operand(lexer)?]) } else { first })
}

fn literal<'a>(lexer: &mut Lexer<'a>) -> Parsed<Operand<&'a str>> {
    if lexer.accept("-") {
        return match literal(lexer)? {
            Operand::Integer(value) => Ok(Operand::Integer(value.wrapping_neg())),
            Operand::Double(value) => Ok(Operand::Double(-value)),
            _ => Err(lexer.unexpected("no sign on the bits of the float before this")),
        };
    }
    let text = lexer.peek();
    let float = match text.get(..2) {
        Some("0f" | "0F") => u32::from_str_radix(&text[2..], 16).ok().map(Operand::Single),
        Some("0d" | "0D") => u64::from_str_radix(&text[2..], 16).ok().map(f64::from_bits).map(Operand::Double),
        _ if text.contains('.') => text.parse().ok().map(Operand::Double),
        _ => return lexer.integer().map(Operand::Integer),
    };
    let float = float.ok_or_else(|| lexer.unexpected("a number"))?;
    lexer.take();
    Ok(float)
}
