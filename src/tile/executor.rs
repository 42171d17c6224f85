//! A device as kernels use it: its limits, its memory and its launches.

use cubecl::future::DynFut;
use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::tile::layout::{Element, Rows};
use crate::tile::plan::{Hardware, IS_NATIVE, Refusal};

/// Runs a kernel on `(executor, cubes, units in a cube)`, with bounds checks only if `cubecl.toml` asks for them.
macro_rules! launch {
    ($grid:expr, $kernel:ident $(::<$($generic:ty),+>)? ($($argument:expr),+ $(,)?)) => {{
        let (executor, cubes, units) = $grid;
        let (client, cubes, units) = (&executor.client, executor.spread(cubes), CubeDim::new_1d(units as u32));
        if $crate::tile::checks_bounds() {
            $kernel::launch $(::<$($generic),+>)? (client, cubes, units, $($argument),+)
        } else {
            $kernel::launch_unchecked $(::<$($generic),+>)? (client, cubes, units, $($argument),+)
        }
    }};
}
pub(crate) use launch;

/// What launches that have been made will show once the device has run them.
pub type Readback<T> = DynFut<Result<T, Refusal>>;

#[derive(Clone)]
pub struct Executor {
    pub client: Client,
    pub hardware: Hardware,
    /// Gives this many bytes for a result or for scratch.
    pub allocator: fn(&Client, usize) -> Handle,
    /// Whether the host may wait for the device, which a browser's may not.
    pub may_block: bool,
}

impl Executor {
    pub fn of(client: &Client) -> Self {
        Self {
            client: client.clone(),
            hardware: Hardware::of(client.properties()),
            allocator: Client::empty,
            may_block: IS_NATIVE,
        }
    }

    /// The f32 values of a buffer that nothing will write again.
    pub fn read(&self, buffer: Handle) -> Readback<Vec<f32>> {
        let client = self.client.clone();
        Box::pin(async move {
            let copies = client.read_async(vec![buffer]).await.map_err(|error| Refusal::of_failure(&error))?;
            Ok(f32::from_bytes(&copies[0]).to_vec())
        })
    }

    /// A dense result, in memory that the widest line divides.
    pub fn rows(&self, rows: usize, columns: usize, element: Element) -> Rows {
        // A size that does not fit a 32-bit address must fail to allocate, not wrap round to a small one.
        let bytes = rows.saturating_mul(columns).max(1).saturating_mul(element.bytes()).saturating_add(15) / 16 * 16;
        Rows { buffer: (self.allocator)(&self.client, bytes), element, columns, pitch: columns }
    }

    /// A result that is laid out as the runtime's own tensors are, so that the next kernel finds aligned rows.
    pub fn pitched_rows(&self, rows: usize, columns: usize, element: Element) -> Rows {
        let layout = self.client.empty_tensor([rows, columns].into(), element.bytes());
        Rows { buffer: layout.memory, element, columns, pitch: layout.strides[0] }
    }

    /// Lays `cubes` out on the device's grid. It may round up, so kernels compare `CUBE_POS` with their own count.
    pub fn spread(&self, cubes: usize) -> CubeCount {
        let [max_x, max_y, _] = self.hardware.max_grid;
        let z = cubes.div_ceil(max_x.saturating_mul(max_y)).max(1);
        let y = cubes.div_ceil(z).div_ceil(max_x).max(1);
        CubeCount::Static(cubes.div_ceil(y * z) as u32, y as u32, z as u32)
    }

    /// A grid with a unit for each of `count` things, which [`flat_index`] numbers.
    pub fn flat(&self, count: usize) -> (&Self, usize, usize) {
        (self, count.div_ceil(self.hardware.flat_units()), self.hardware.flat_units())
    }

    /// Sets every 32-bit word of a buffer.
    pub fn fill(&self, buffer: &Handle, word: u32) -> Result<(), Refusal> {
        let words = buffer.size_in_used() as usize / size_of::<u32>();
        let width = 1 << (words | self.hardware.line(Element::F32)).trailing_zeros();
        let (lines, address) = (words / width, self.hardware.address_type(words)?);
        // SAFETY: the length is the buffer's own, and the kernel writes no line past the count it is given.
        unsafe {
            let buffer = BufferArg::from_raw_parts(buffer.clone(), words);
            launch!(self.flat(lines), fill_words(address, width, buffer, lines, word));
        }
        Ok(())
    }
}

#[cube]
pub fn flat_index() -> usize {
    CUBE_POS * CUBE_DIM as usize + UNIT_POS as usize
}

#[cube(launch, launch_unchecked, address_type = "dynamic")]
fn fill_words<V: Size>(lines: &mut [Vector<u32, V>], count: usize, word: u32) {
    let index = flat_index();
    if index < count {
        lines[index] = Vector::new(word);
    }
}
