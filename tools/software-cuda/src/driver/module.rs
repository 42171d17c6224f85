//! Modules of PTX, and the launch of their kernels.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::stream::Work;
use super::{Driver, Handle};
use crate::card::{DEFAULT_SHARED_BYTES, DRIVER_VERSION, NEWEST_PTX};
use crate::finding::{Finding, Kind, refusal};
use crate::kernel::{Geometry, Kernel, Launch, build, quote};
use crate::ptx::{Module, Space, SyntaxError, Target, parse};
use crate::status::{Error, Status};

pub struct Function {
    card: usize,
    kernel: Arc<Kernel>,
    most_dynamic_bytes: usize,
}

impl Driver {
    pub fn load_module(&mut self, text: &str) -> Result<Handle, Error> {
        let (card, text) = (self.current_card()?, Arc::<str>::from(text));
        let module = parse(&text).map_err(|error| self.reject(&text, &error))?;
        self.check_target(&module)?;
        let (globals, mut functions) = (self.place_globals(card, &module)?, Vec::new());
        for function in module.functions.iter().filter(|function| function.is_kernel) {
            let kernel = build(&text, &module, function, &globals).map_err(|error| self.reject(&text, &error))?;
            let most_dynamic_bytes = DEFAULT_SHARED_BYTES.checked_sub(kernel.static_shared_bytes).ok_or_else(|| {
                refusal(Error::INVALID_PTX, format!("{} has too much static shared memory", kernel.name))
            })?;
            functions.push(self.functions.add(Function { card, kernel: Arc::new(kernel), most_dynamic_bytes }));
        }
        Ok(self.modules.add(functions))
    }

    /// A program may fall back when a module fails to load, and would then pass with its kernel never run.
    fn reject(&self, text: &str, SyntaxError { line, reason }: &SyntaxError) -> Error {
        (self.report)(&Finding::new(Kind::Unsupported, format!("{reason}\n    at {}", quote(text, *line))));
        Error::INVALID_PTX
    }

    fn check_target(&self, module: &Module<'_>) -> Status {
        let (Target { capability, is_specific }, own) = (module.target, self.model.capability);
        if module.version > NEWEST_PTX {
            Err(refusal(Error::UNSUPPORTED_PTX_VERSION, format!("the PTX is too new for driver {DRIVER_VERSION}")))
        } else if capability > own || (is_specific && capability != own) {
            Err(refusal(Error::NO_BINARY_FOR_GPU, format!("code for sm_{capability} cannot run on sm_{own}")))
        } else {
            Ok(())
        }
    }

    fn place_globals<'a>(&mut self, card: usize, module: &Module<'a>) -> Result<HashMap<&'a str, u64>, Error> {
        let mut addresses = HashMap::new();
        for variable in module.variables.iter().filter(|variable| variable.space == Space::Global) {
            let address = self.allocate(card, variable.bytes.max(1))?;
            let bytes = self.global.bytes(card, address, variable.initial.len());
            bytes.expect("a variable has room for its initialiser").copy_from_slice(&variable.initial);
            addresses.insert(variable.name, address);
        }
        Ok(addresses)
    }

    pub fn function(&self, module: Handle, name: &str) -> Result<Handle, Error> {
        let mut functions = self.modules.get(module)?.iter().copied();
        functions.find(|&function| self.functions[function].kernel.name == name).ok_or(Error::NOT_FOUND)
    }

    pub fn opt_in_to_shared(&mut self, function: Handle, dynamic_bytes: usize) -> Status {
        self.health(self.functions.get(function)?.card)?;
        let (Function { kernel, most_dynamic_bytes, .. }, most) =
            (&mut self.functions[function], self.model.shared_bytes);
        if dynamic_bytes > most - kernel.static_shared_bytes {
            let reason = format!("{} asks for {dynamic_bytes} bytes of shared memory, of {most}", kernel.name);
            return Err(refusal(Error::INVALID_VALUE, reason));
        }
        *most_dynamic_bytes = dynamic_bytes;
        Ok(())
    }

    /// Where each of a kernel's arguments lies among its parameters.
    pub fn parameters(&self, function: Handle) -> Result<&[Range<usize>], Error> {
        Ok(&self.functions.get(function)?.kernel.parameters)
    }

    pub fn launch(&mut self, function: Handle, geometry: Geometry, stream: Handle, parameters: Vec<u8>) -> Status {
        let ((stream, card), function) = (self.resolve(stream)?, self.functions.get(function)?);
        if function.card != card {
            return Err(refusal(Error::INVALID_HANDLE, "the kernel and the stream belong to different cards"));
        }
        let launch = Launch::new(function.kernel.clone(), geometry, function.most_dynamic_bytes, parameters);
        let launch = launch.map_err(|reason| refusal(Error::INVALID_VALUE, reason))?;
        self.submit(stream, Work::Launch(Arc::new(launch)))
    }
}
