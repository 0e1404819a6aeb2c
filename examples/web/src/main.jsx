import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  generateId,
  lastAssistantMessageIsCompleteWithApprovalResponses,
} from "ai";
import { useEffect, useRef, useState } from "react";
import { createRoot } from "react-dom/client";
import { Message } from "./message.jsx";
import "./style.css";

localStorage.token ??= crypto.getRandomValues(new Uint32Array(8)).join("-");
if (!/^#\w+$/.test(location.hash)) history.replaceState(null, "", `#${generateId()}`);
addEventListener("hashchange", () => location.reload());

const id = location.hash.slice(1);
const headers = { Authorization: `Bearer ${localStorage.token}` };
const transport = new DefaultChatTransport({ api: "vercel", headers });
const IDEAS = ["What is the weather in Lima?", "Book a table for 2 at Central."];

async function storedMessages() {
  const response = await fetch(`vercel/${id}/messages`, { headers });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function wordsOf(error) {
  try {
    return JSON.parse(error.message).error.message;
  } catch {
    return error.message;
  }
}

function App() {
  const [failure, setFailure] = useState();
  const [notice, setNotice] = useState();
  const [isJoining, setJoining] = useState(true);
  const mustRejoin = useRef(false);
  const chat = useChat({
    id,
    transport,
    experimental_throttle: 30,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithApprovalResponses,
    onData: ({ type, data }) => {
      if (type === "data-notice") setNotice(data.text); // Such as the local model's download.
      if (type === "data-error") mustRejoin.current = data.category === "rejoin";
    },
    onFinish: () => setNotice(),
    onError: (error) => {
      // A TypeError is how fetch says that the connection is lost. The turn goes on meanwhile.
      if (mustRejoin.current || error instanceof TypeError) setTimeout(rejoin, 500);
      else setFailure(wordsOf(error));
      mustRejoin.current = false;
    },
  });
  const { messages, status } = chat;
  const isBusy = status === "submitted" || status === "streaming";
  const isSilent = messages.at(-1)?.parts.every((part) => part.type === "step-start");

  // The store is the truth: show it, follow what runs, and look again in case that had just ended.
  async function rejoin() {
    try {
      setJoining(true);
      chat.setMessages(await storedMessages());
      await chat.resumeStream();
      chat.setMessages(await storedMessages());
      setJoining(false);
    } catch (error) {
      if (error instanceof TypeError) return void setTimeout(rejoin, 1000);
      setFailure(wordsOf(error));
      setJoining(false);
    }
  }
  useEffect(() => void rejoin(), []);

  function send(text, files) {
    setFailure();
    chat.sendMessage({ text, files });
  }
  function regenerate() {
    setFailure();
    chat.regenerate();
  }
  // chat.stop() would only drop the connection, as a reload does.
  const stop = () => fetch(`sessions/${id}/cancel`, { method: "POST", headers });

  return (
    <>
      <header>
        <b>turnkeep</b>
        <span>Reload at any time. The answer goes on.</span>
        <button onClick={() => (location.hash = generateId())}>New chat</button>
      </header>
      <main>
        <div className="column" role="log" aria-busy={isBusy}>
          {!messages.length && !isJoining && (
            <div className="welcome">
              <h1>What can I do for you?</h1>
              {IDEAS.map((idea) => (
                <button key={idea} onClick={() => send(idea)}>
                  {idea}
                </button>
              ))}
            </div>
          )}
          {messages.map((message) => (
            <Message key={message.id} message={message} decide={chat.addToolApprovalResponse} />
          ))}
          {notice && isSilent && <p className="quiet">{notice}</p>}
          {isBusy && <div className="pulse" />}
          {isJoining && !isBusy && status === "error" && <p className="quiet">Reconnecting…</p>}
          {failure && <p role="alert">{failure}</p>}
          {messages.length > 0 && !isBusy && !isJoining && (
            <button className="again" onClick={regenerate}>
              {failure ? "Try again" : "Regenerate"}
            </button>
          )}
        </div>
      </main>
      <Composer {...{ isBusy, isJoining, send, stop }} />
    </>
  );
}

function Composer({ isBusy, isJoining, send, stop }) {
  const [text, setText] = useState("");
  const [files, setFiles] = useState();
  const canSend = !isBusy && !isJoining && Boolean(text.trim() || files?.length);

  function submit(event) {
    event.preventDefault();
    if (!canSend) return;
    send(text, files);
    setText("");
    setFiles();
  }
  function onKeyDown(event) {
    if (event.key === "Enter" && !event.shiftKey && !event.nativeEvent.isComposing) submit(event);
  }
  function attach({ target }) {
    const chosen = new DataTransfer();
    for (const file of target.files) chosen.items.add(file);
    setFiles(chosen.files);
    target.value = "";
  }

  return (
    <form className="column" onSubmit={submit}>
      <textarea
        aria-label="Message"
        placeholder="Write a message"
        rows={1}
        autoFocus
        value={text}
        onChange={(event) => setText(event.target.value)}
        onKeyDown={onKeyDown}
      />
      <label>
        {files?.length ? `${files.length} attached` : "Attach"}
        <input type="file" multiple onChange={attach} />
      </label>
      {isBusy ? (
        <button key="stop" type="button" className="primary" onClick={stop}>
          Stop
        </button>
      ) : (
        <button className="primary" disabled={!canSend}>
          Send
        </button>
      )}
    </form>
  );
}

createRoot(document.getElementById("root")).render(<App />);
