import Lean.Data.Json
import Lean.Elab.Deriving.FromToJson
import Forkback.Model.Repo

/-!
Runs the model. Each line of input is JSON: a request, or `{"start": LAYER}` for a new repo.
Each line of output tells whether that was refused, and all that the repo then holds.
-/

open Lean (Json FromJson ToJson toJson fromJson?)
open Forkback

deriving instance FromJson for Change, Event, Request
deriving instance ToJson for Message

def describeCommit (history : History) (id : Nat) : Json :=
  let snapshot := history.snapshot id
  let files := (paths snapshot).filterMap fun path =>
    (visible snapshot path).map fun content => ("/".intercalate path, toJson content)
  json% {
    parents: $(history.parents id),
    messages: $((history.replay id).messages),
    files: $(Json.mkObj files)
  }

def describe (repo : Repo) (refused : Bool) : Json :=
  let commits := ((List.range repo.nextId).filter repo.has).map fun id =>
    (toString id, describeCommit repo.history id)
  json% {
    refused: $refused,
    heads: $(Json.mkObj (repo.heads.map fun (name, id) => (name, toJson id))),
    commits: $(Json.mkObj commits)
  }

def answer (repo : Repo) (line : String) : Except String (Option Repo) := do
  let json ← Json.parse line
  match json.getObjVal? "start" with
  | .ok workspace => return Repo.start (← fromJson? workspace)
  | .error _ => return repo.attempt (← fromJson? json)

def main : IO Unit := do
  let (input, output) := (← IO.getStdin, ← IO.getStdout)
  let mut repo := Repo.start []
  repeat
    let line ← input.getLine
    if line.isEmpty then break
    let after ← IO.ofExcept (answer repo line)
    repo := after.getD repo
    output.putStrLn (describe repo after.isNone).compress
    output.flush
