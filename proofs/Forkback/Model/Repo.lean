import Forkback.Model.History

/-! Branches, the log of operations, and all that a user can ask for. -/

namespace Forkback

/-- Undo and redo are one move: swap `other` with where the branch stands now. -/
structure Operation where
  branch : String
  other : Option Nat
  leftAt : Option Nat

structure Repo where
  history : History
  nextId : Nat
  heads : List (String × Nat)
  done : List Operation := []
  undone : List Operation := []
  /-- Undone before a newer operation. They cannot be redone, but `gc` still keeps their commits. -/
  superseded : List Operation := []

inductive Request where
  | step (branch : String) (event : Event)
  | fork (origin : Nat) (branch : String)
  | revert (branch : String) (target : Nat)
  | merge (source : Nat) (branch : String)
  | discard (branch : String)
  | undo
  | redo
  /-- `forget` drops the log of operations first, as `keep_days=0` does. -/
  | gc (forget : Bool)

namespace Repo

def start (workspace : Layer) : Repo where
  history id := if id = 0 then some ⟨.started workspace, [], [workspace]⟩ else none
  nextId := 1
  heads := [("main", 0)]

def head (repo : Repo) (branch : String) : Option Nat :=
  repo.heads.lookup branch

def has (repo : Repo) (id : Nat) : Bool :=
  (repo.history id).isSome

/-- The messages and files of a branch, if there is one of that name. -/
def state (repo : Repo) (branch : String) : Option State :=
  (repo.head branch).map repo.history.replay

def setHead (repo : Repo) (branch : String) (target : Option Nat) : Repo :=
  { repo with heads := target.toList.map (branch, ·) ++ repo.heads.filter (·.1 ≠ branch) }

/-- Moves a name and logs that as an operation. -/
def move (repo : Repo) (branch : String) (target : Option Nat) : Repo :=
  { repo.setHead branch target with
    done := ⟨branch, repo.head branch, target⟩ :: repo.done
    undone := []
    superseded := repo.undone ++ repo.superseded }

/-- Stores a child of `parent` under `nextId`, and moves no name. -/
def store (repo : Repo) (event : Event) (parent : Nat) (merged : List Nat) : Repo :=
  let commit := ⟨event, parent :: merged, push event.changes (repo.history.snapshot parent)⟩
  { repo with
    history := fun id => if id = repo.nextId then some commit else repo.history id
    nextId := repo.nextId + 1 }

def ancestors (repo : Repo) (ids : List Nat) : List Nat :=
  repo.history.walk repo.nextId ids

/-- The newest commit that both descend from, through merges too. -/
def mergeBase (repo : Repo) (one other : Nat) : Nat :=
  let (ours, theirs) := (repo.ancestors [one], repo.ancestors [other])
  ((List.range repo.nextId).reverse.find? fun id => id ∈ ours && id ∈ theirs).getD 0

def merge (repo : Repo) (branch : String) (head source : Nat) : Option Repo :=
  let base := repo.mergeBase head source
  let snapshot := repo.history.snapshot
  if base = source then repo
  else (mergeLayer (snapshot base) (snapshot head) (snapshot source)).map fun layer =>
    (repo.store (.merged layer) head [source]).move branch repo.nextId

def swapped (repo : Repo) (operation : Operation) : Operation :=
  { operation with other := repo.head operation.branch, leftAt := operation.other }

/-- The commits that a branch or a logged operation names. -/
def roots (repo : Repo) : List Nat :=
  repo.heads.map (·.2) ++
    (repo.done ++ repo.undone ++ repo.superseded).flatMap fun o => o.other.toList ++ o.leftAt.toList

def forget (repo : Repo) : Repo :=
  { repo with done := [], undone := [], superseded := [] }

def collect (repo : Repo) : Repo :=
  let live := repo.ancestors repo.roots
  { repo with history := fun id => if id ∈ live then repo.history id else none }

/-- Gives none if the request is refused. -/
def attempt (repo : Repo) : Request → Option Repo
  | .step branch event =>
    (repo.head branch).map fun head => (repo.store event head []).setHead branch repo.nextId
  | .fork origin branch =>
    if repo.has origin ∧ repo.head branch = none then repo.move branch origin else none
  | .revert branch target =>
    (repo.head branch).bind fun head =>
      if head = target then repo else if repo.has target then repo.move branch target else none
  | .merge source branch =>
    (repo.head branch).bind fun head =>
      if repo.has source then repo.merge branch head source else none
  | .discard branch => (repo.head branch).map fun _ => repo.move branch none
  | .undo =>
    match repo.done with
    | [] => none
    | last :: done =>
      some { repo.setHead last.branch last.other with
        done, undone := repo.swapped last :: repo.undone }
  | .redo =>
    match repo.undone with
    | [] => none
    | last :: undone =>
      some { repo.setHead last.branch last.other with
        undone, done := repo.swapped last :: repo.done }
  | .gc forget => (if forget then repo.forget else repo).collect

/-- A refused request changes nothing. -/
def perform (repo : Repo) (request : Request) : Repo :=
  (repo.attempt request).getD repo

def run (repo : Repo) (requests : List Request) : Repo :=
  requests.foldl perform repo

/-- Some workspace and some list of requests lead to this repo. -/
def Possible (repo : Repo) : Prop :=
  ∃ workspace requests, repo = (start workspace).run requests

end Repo

namespace Request

def IsGc : Request → Prop
  | .gc _ => True
  | _ => False

/-- It is a `gc`, or names another branch. Undo and redo name none, and may move any. -/
def Spares (name : String) : Request → Prop
  | .step branch _ | .fork _ branch | .revert branch _ | .merge _ branch | .discard branch =>
    name ≠ branch
  | .gc _ => True
  | .undo | .redo => False

/-- It cannot move this branch back: it is a step or a merge anywhere, or spares the branch. -/
def OnlyAddsTo (name : String) : Request → Prop
  | .step .. | .merge .. => True
  | request => request.Spares name

end Request
end Forkback
