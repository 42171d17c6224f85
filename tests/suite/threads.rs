//! Tensors that pass between threads, with no sync by the program.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::channel;
use std::thread;

use burn::prelude::*;
use burn::tensor::distributed::{DistributedConfig, DistributedContext, ReduceOperation};
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::observer::{FusionObservation, FusionObserver};
use burn_fusion::stream::StreamId;
use burn_ir::OperationIr;
use burn_tile::ops;
use burn_tile_examples::custom_kernel::WeightedGram;

use crate::process::{FORCED, installed};
use crate::reference::Host;
use crate::support::{calls_on_tiles, reinterpret};

fn filled(value: f64) -> Host<2> {
    Host::from_fn([4, 4], |_| value)
}

fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Each may overwrite its operand, which holds ones, and gives twos.
const WRITES: [fn(Tensor<2>) -> Tensor<2>; 5] = [
    |x| x * 2.0,
    |x| (x + 3.0).sqrt(),
    |x| x.slice_assign(s![.., ..], filled(2.0).upload()),
    |x| filled(0.5).upload().matmul(filled(0.5).upload()) + x,
    |x| ops::matmul_accumulate(x, filled(0.5).upload(), filled(0.5).upload()).unwrap(),
];

#[test]
fn a_write_in_place_on_one_thread_is_seen_on_any_other() {
    installed(&[], || {
        let reads: [fn(Tensor<2>) -> Tensor<2>; 4] =
            [|x| x, |x| x.clone() + x - 2.0, |x| x.mean_dim(0).expand([4, 4]), |x| x.to_device(&Device::flex())];
        for (write, read) in WRITES.into_iter().flat_map(|write| reads.map(|read| (write, read))) {
            let ones = || filled(1.0).upload();
            let x = ones();
            filled(2.0).assert_is(read(elsewhere(|| write(x))));

            let y = write(ones());
            elsewhere(|| filled(2.0).assert_is(read(y)));

            let x = elsewhere(ones);
            let y = elsewhere(|| write(x));
            elsewhere(|| filled(2.0).assert_is(read(y)));
        }
    });
}

/// A server's reads are polled like these. CubeCL takes a stream that has once waited for some memory to be up to date with it.
#[test]
fn a_thread_that_only_reads_back_sees_each_later_write_in_place() {
    installed(&[], || {
        let ((to_reader, tensors), (to_writer, values)) = (channel::<Tensor<2>>(), channel());
        thread::spawn(move || tensors.into_iter().for_each(|x| to_writer.send(Host::read(x).values).unwrap()));
        let read_elsewhere = |x| to_reader.send(x).map(|()| values.recv().unwrap()).unwrap();
        for write in WRITES {
            let x = filled(1.0).upload();
            assert_eq!(read_elsewhere(filled(3.0).upload()), filled(3.0).values);
            assert_eq!(read_elsewhere(write(x)), filled(2.0).values);
        }
    });
}

#[test]
fn a_write_in_place_waits_for_another_threads_read() {
    installed(&[], || {
        for write in WRITES {
            let x = filled(1.0).upload();
            let shared = x.clone();
            let copy = elsewhere(|| shared.flip([0]));
            filled(2.0).assert_is(write(x));
            filled(1.0).assert_is(copy);
        }
    });
}

/// Under CUDA, a write to another thread's memory ends in a wait for the device, and would do so at every step.
#[test]
fn what_one_thread_made_moves_to_the_thread_that_updates_it() {
    installed(FORCED, || {
        let place = |x: &Tensor<2>| {
            let mut place = None;
            let note = |it: &mut CubeTensor| place = Some((it.handle.stream, it.handle.memory.descriptor().id));
            drop(reinterpret::<1>(x.clone().flatten(0, 1), note));
            Device::default().sync().unwrap();
            place.unwrap()
        };
        for write in WRITES {
            let made = filled(1.0).upload();
            elsewhere(|| {
                let moved = write(made);
                let (owner, memory) = place(&moved);
                assert_eq!(owner, StreamId::current());
                let halved = moved * 0.5;
                assert_eq!(place(&halved), (owner, memory), "its own memory is written in place");
                filled(1.0).assert_is(halved);
            });
        }
    });
}

#[test]
fn a_graph_sees_a_write_to_an_input_that_another_thread_made() {
    installed(FORCED, || {
        let input = RefCell::new(elsewhere(|| filled(0.0).upload()));
        let device = Device::default();
        // The tensor now has this thread's name, and still the other's memory.
        input.borrow_mut().inplace(Tensor::transpose);
        input.borrow_mut().inplace(Tensor::transpose);
        let mut graph = burn::tensor::capture(&device, || input.borrow().clone() + 1.0);
        for value in [3.0, 5.0] {
            input.borrow_mut().inplace(|it| it.slice_assign(s![.., ..], filled(value).upload()));
            device.sync().unwrap();
            // SAFETY: the input outlives the graph, and only this thread uses it.
            filled(value + 1.0).assert_is(unsafe { graph.replay() }.clone());
        }
    });
}

#[test]
fn two_threads_take_turns_on_one_tensor() {
    installed(&[], || {
        let ((to_other, from_first), (to_first, from_other)) = (channel::<Tensor<2>>(), channel());
        thread::spawn(move || from_first.into_iter().for_each(|x| to_first.send(x * -1.0).unwrap()));
        let mut x = filled(0.0).upload();
        for turn in 0..101 {
            to_other.send(x + f64::from(turn)).unwrap();
            x = from_other.recv().unwrap();
        }
        filled((0..101).fold(0.0, |x, turn| -(x + f64::from(turn)))).assert_is(x);
    });
}

#[test]
fn a_graph_records_nothing_of_a_busy_neighbour() {
    installed(&[], || {
        let (device, is_done, turns) = (Device::default(), AtomicBool::new(false), AtomicUsize::new(0));
        let x = Host::integers([4, 4], 1);
        let input = x.upload();
        thread::scope(|scope| {
            scope.spawn(|| {
                let mut count = filled(0.0).upload();
                while !is_done.load(Ordering::Relaxed) {
                    count = count + 1.0;
                    filled(turns.fetch_add(1, Ordering::Relaxed) as f64 + 1.0).assert_is(count.clone());
                }
            });
            let mut graph = burn::tensor::capture(&device, || {
                let before = turns.load(Ordering::Relaxed);
                let product = input.clone().matmul(input.clone()) + 1.0;
                while turns.load(Ordering::Relaxed) < before + 2 {
                    thread::yield_now();
                }
                product
            });
            // SAFETY: the input outlives the graph, and only this thread uses it.
            let results = [(); 3].map(|()| Host::read(unsafe { graph.replay() }.clone()).values);
            is_done.store(true, Ordering::Relaxed);
            assert!(graph.is_hardware());
            assert_eq!(results, [(); 3].map(|()| x.matmul(&x).map(|_, it| it + 1.0).values));
        });
    });
}

struct AllReduces(AtomicUsize);

impl FusionObserver for AllReduces {
    fn registered(&self, operation: &OperationIr) {
        self.0.fetch_add(usize::from(matches!(operation, OperationIr::Distributed(_))), Ordering::Relaxed);
    }

    fn block_starts(&self, _: burn_fusion::observer::BlockOperations<'_>) {}

    fn block_ran(&self) {}
}

/// wgpu has no collectives, so this counts the gradients that Burn submits to one.
#[test]
fn data_parallel_training_syncs_every_parameter() {
    installed(FORCED, || {
        let (device, seen) = (Device::default().autodiff(), Arc::new(AllReduces(AtomicUsize::new(0))));
        let _watching = FusionObservation::new(seen.clone());
        let context =
            DistributedContext::init(vec![device.clone()], DistributedConfig { all_reduce_op: ReduceOperation::Sum });
        let parameter = |shape: [usize; 2]| {
            Tensor::ones(shape, &device).require_grad().set_distributed(burn::module::ParamId::new())
        };
        let gram = ops::custom::<WeightedGram>(&[parameter([2, 3]), parameter([3, 1]), parameter([3, 2])]).unwrap();
        let shared = parameter([2, 2]);
        let gradients = ops::matmul_accumulate(gram, shared.clone(), shared).unwrap().sum().backward();
        assert_eq!((seen.0.load(Ordering::Relaxed), calls_on_tiles("weighted-gram")), (4, 1));
        std::mem::forget((gradients, context));
    });
}
