//! Parses a module's directives and the headers of its functions.

use super::body::{scope, variable};
use super::lexer::{Lexer, Parsed};
use super::{Function, Module, SyntaxError, Target, Variable};

pub fn parse(text: &str) -> Parsed<Module<'_>> {
    let (lexer, mut module) = (&mut Lexer::new(text), Module::default());
    loop {
        match lexer.peek() {
            "" => return Ok(module),
            ".version" => module.version = version(lexer)?,
            ".target" => module.target = target(lexer)?,
            ".address_size" | ".file" => lexer.skip_line(),
            ".section" => lexer.skip_past("}")?,
            ".pragma" => lexer.skip_past(";")?,
            ".visible" | ".extern" | ".weak" => _ = lexer.take(),
            ".entry" | ".func" => module.functions.extend(function(lexer)?),
            _ => {
                module.variables.push(variable(lexer)?);
                lexer.expect(";")?;
            }
        }
    }
}

fn version(lexer: &mut Lexer<'_>) -> Parsed<u32> {
    lexer.take();
    let version = lexer.peek().replace('.', "").parse().map_err(|_| lexer.unexpected("a version"))?;
    lexer.take();
    Ok(version)
}

fn target(lexer: &mut Lexer<'_>) -> Parsed<Target> {
    lexer.take();
    let name = lexer.peek().trim_start_matches("sm_");
    let digits = name.trim_end_matches(['a', 'f']);
    let capability = digits.parse().map_err(|_| lexer.unexpected("a target"))?;
    lexer.skip_line();
    Ok(Target { capability, is_specific: digits != name })
}

/// A declaration with no body gives `None`.
fn function<'a>(lexer: &mut Lexer<'a>) -> Parsed<Option<Function<'a>>> {
    let mut function = Function {
        is_kernel: lexer.take() == ".entry",
        results: parameters(lexer)?,
        name: lexer.word()?,
        parameters: parameters(lexer)?,
        ..Function::default()
    };
    loop {
        let line = lexer.line();
        match lexer.take() {
            ";" => return Ok(None),
            "{" => return Ok(Some(Function { body: scope(lexer)?, ..function })),
            ".maxntid" => function.most_threads = Some(extents(lexer)?.iter().product()),
            ".reqntid" => function.required_block = Some(extents(lexer)?),
            ".minnctapersm" | ".maxnreg" => _ = lexer.integer()?,
            ".reqnctapercluster" if extents(lexer)? == [1; 3] => {}
            ".noreturn" | ".explicitcluster" => {}
            other => return Err(SyntaxError { line, reason: format!("the directive `{other}` is not modelled") }),
        }
    }
}

fn parameters<'a>(lexer: &mut Lexer<'a>) -> Parsed<Vec<Variable<'a>>> {
    if lexer.accept("(") { lexer.list(")", variable) } else { Ok(Vec::new()) }
}

fn extents(lexer: &mut Lexer<'_>) -> Parsed<[u32; 3]> {
    let mut extents = [lexer.integer()? as u32, 1, 1];
    for extent in &mut extents[1..] {
        if lexer.accept(",") {
            *extent = lexer.integer()? as u32;
        }
    }
    Ok(extents)
}
