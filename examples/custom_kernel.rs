//! Runs `common/src/custom_kernel.rs`, a whole program with a kernel of its own. That file is the one to read and to
//! copy. It lies in the library because the tests and the page launch its kernel too.

fn main() -> Result<(), burn_tile::Error> {
    burn_tile_examples::custom_kernel::main()
}
