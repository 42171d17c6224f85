//! Reads the text of PTX, and flattens each kernel into one list of instructions with every name resolved.

mod body;
mod lexer;
mod link;
mod parser;
mod symbol;
mod syntax;
mod types;

pub use link::{Program, link};
pub use parser::parse;
pub use symbol::{SHARED_BASE, Special, Symbol};
pub use syntax::{Function, Instruction, Module, Operand, Space, SyntaxError, Target, Variable};
pub use types::Type;
