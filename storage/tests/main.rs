mod fixture;
mod layout;
mod locks;
mod model;
mod recovery;
mod refill;
