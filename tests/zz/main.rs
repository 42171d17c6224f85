#![allow(dead_code, unused_imports)]
mod process; mod support; mod replay; mod llama;
mod webgpu { pub mod device { pub fn register() {} } }
