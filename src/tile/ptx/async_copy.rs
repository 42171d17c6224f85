//! `cp.async`: a unit copies a line from global to shared memory, and waits for its copies in groups.

use cubecl::intrinsic;
use cubecl::ir::dialect::barrier::CopyAsyncOp;
use cubecl::prelude::barrier::copy_async;
use cubecl::prelude::*;

use super::{Address, CubeMemory, first_elements};

/// A unit's copies into one memory. The hardware counts groups for the whole unit, so `queues` of these take turns
/// to commit.
#[derive(CubeType)]
pub struct CopyQueue<S: Numeric, V: Size> {
    stand_in: ComptimeOption<InFlight<S, V>>,
    #[cube(comptime)]
    queues: usize,
}

#[cube]
impl<S: Numeric, V: Size> CopyQueue<S, V> {
    /// At most `capacity` copies are in flight at once.
    pub fn new(memory: &CubeMemory<S, V>, #[comptime] capacity: usize, #[comptime] queues: usize) -> Self {
        let stand_in = if comptime![memory.is_stand_in] {
            ComptimeOption::new_Some(InFlight::<S, V>::new(capacity))
        } else {
            ComptimeOption::new_None()
        };
        CopyQueue::<S, V> { stand_in, queues }
    }

    /// Copies the first line of `source`.
    pub fn copy(&mut self, source: &[Vector<S, V>], memory: &mut CubeMemory<S, V>, to: Address) {
        if comptime![memory.is_stand_in] {
            self.stand_in.as_mut().unwrap().start(source[0], memory, to);
        } else {
            let width = V::value().comptime();
            copy_async(source, memory.lines_from(to), comptime![width as u32]);
        }
    }

    /// Reads only the first `count` elements, and fills the line up with zeros.
    pub fn copy_first(&mut self, source: &[Vector<S, V>], count: usize, memory: &mut CubeMemory<S, V>, to: Address) {
        if comptime![memory.is_stand_in] {
            self.stand_in.as_mut().unwrap().start(first_elements::<S, V>(source[0], count), memory, to);
        } else {
            let bytes = S::size().comptime();
            copy_bytes(source, memory.lines_from(to), (count * bytes) as u32);
        }
    }

    /// Makes a group of the copies since the last one.
    pub fn commit(&mut self) {
        if comptime![self.stand_in.is_some()] {
            increment(&self.stand_in.as_ref().unwrap().committed);
        } else {
            gpu_asm!("cp.async.commit_group;");
        }
    }

    /// Returns once all groups of this queue have landed, but for the latest `pending`.
    pub fn wait(&mut self, memory: &mut CubeMemory<S, V>, #[comptime] pending: usize) {
        if comptime![memory.is_stand_in] {
            self.stand_in.as_mut().unwrap().land(memory, pending);
        } else {
            let groups = comptime![pending * self.queues];
            gpu_asm!("cp.async.wait_group {groups};", groups = const groups);
        }
    }
}

/// CubeCL's `copy_async_checked` passes the length as an index, which the assembler refuses if that has 64 bits.
#[cube]
#[allow(unused_variables, reason = "the body exists only when the kernel expands")]
fn copy_bytes<T: CubePrimitive>(source: &[T], target: &mut [T], bytes: u32) {
    intrinsic!(|scope| {
        // SAFETY: both pointers are to expansions, which live as long as the scope.
        let [from, to] =
            [source, &*target].map(|it| unsafe { *it.__expand_as_ptr_unchecked_method(scope) }.value(scope));
        let (bytes, line) = (bytes.read_value(scope), T::__expand_size(scope));
        scope.register(&CopyAsyncOp::new(scope.ctx_mut(), from, to, bytes, line, true));
    })
}

/// A ring of the copies that have started and not landed.
#[derive(CubeType)]
struct InFlight<S: Numeric, V: Size> {
    cells: Array<S>,
    targets: Array<usize>,
    groups: Array<usize>,
    started: RuntimeCell<usize>,
    landed: RuntimeCell<usize>,
    committed: RuntimeCell<usize>,
    #[cube(comptime)]
    capacity: usize,
    #[cube(comptime)]
    _width: std::marker::PhantomData<V>,
}

#[cube]
impl<S: Numeric, V: Size> InFlight<S, V> {
    fn new(#[comptime] capacity: usize) -> Self {
        let width = V::value().comptime();
        InFlight::<S, V> {
            cells: Array::new(comptime![capacity * width]),
            targets: Array::new(capacity),
            groups: Array::new(capacity),
            started: RuntimeCell::<usize>::new(0usize),
            landed: RuntimeCell::<usize>::new(0usize),
            committed: RuntimeCell::<usize>::new(0usize),
            capacity,
            _width: comptime![std::marker::PhantomData],
        }
    }

    fn start(&mut self, line: Vector<S, V>, memory: &mut CubeMemory<S, V>, target: Address) {
        let (place, width) = (self.started.read() % self.capacity, V::value().comptime());
        #[unroll]
        for lane in 0..width {
            self.cells[place * width + lane] = line.extract(lane);
        }
        self.targets[place] = CubeMemory::<S, V>::line_index(target);
        self.groups[place] = self.committed.read();
        increment(&self.started);
        memory.poison(target);
    }

    fn land(&mut self, memory: &mut CubeMemory<S, V>, #[comptime] pending: usize) {
        let width = V::value().comptime();
        while self.landed.read() < self.started.read()
            && self.groups[self.landed.read() % self.capacity] + pending < self.committed.read()
        {
            let place = self.landed.read() % self.capacity;
            let mut line = Vector::<S, V>::empty();
            #[unroll]
            for lane in 0..width {
                line.insert(lane, self.cells[place * width + lane]);
            }
            memory.set_line(Address::of(self.targets[place]), line);
            increment(&self.landed);
        }
    }
}

#[cube]
fn increment(counter: &RuntimeCell<usize>) {
    counter.store(counter.read() + 1);
}
