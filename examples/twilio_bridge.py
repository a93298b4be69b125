"""A phone agent that books visits: Twilio Media Streams on one side, the OpenAI Agents SDK on the other.

    OPENAI_API_KEY=... python examples/twilio_bridge.py

It listens on 127.0.0.1:8000. Put it behind a proxy that checks Twilio's signature, and answer calls with
`<Connect><Stream url="wss://YOUR-HOST/stream"/></Connect>`.
"""

import asyncio
import base64
import logging
import os

import uvicorn
from agents import function_tool
from agents.realtime import RealtimeAgent, RealtimeRunner
from fastapi import FastAPI, WebSocket

import otel_callreceipt as cr
from otel_callreceipt.integrations import openai_realtime, twilio_media

calendar: dict[str, str] = {}  # stands in for the clinic's system: slot to patient


class SlotTaken(Exception):
    pass


@function_tool
@cr.effect("calendar", rejects=SlotTaken, receipt=lambda booking: booking["id"])
async def book(slot: str, patient: str) -> dict[str, str]:
    """Book a visit in a slot such as tue-10."""
    if slot in calendar:
        raise SlotTaken
    calendar[slot] = patient
    cr.current_call().expect("booked", verify=lambda: calendar.get(slot) == patient)
    return {"id": slot}


app = FastAPI()
agent = RealtimeAgent(name="Reception", instructions="Book visits for callers. Be brief.", tools=[book])
SETTINGS = {"input_audio_format": "g711_ulaw", "output_audio_format": "g711_ulaw"}


@app.websocket("/stream")
async def stream(websocket: WebSocket):
    await websocket.accept()
    model = {"initial_model_settings": SETTINGS}
    if url := os.environ.get("REALTIME_URL"):
        model["url"] = url
    session = await RealtimeRunner(agent, config={"tracing_disabled": True}).run(model_config=model)

    async with twilio_media.attach(websocket, workflow="booking") as phone, openai_realtime.attach(session), session:
        phone.call.no_outcome()  # until a booking is made
        await relay(websocket, session)


async def relay(websocket, session):
    async def speak(sid):
        async for event in session:
            if event.type == "audio":
                payload = base64.b64encode(event.audio.data).decode()
                await websocket.send_json({"event": "media", "streamSid": sid, "media": {"payload": payload}})
            elif event.type == "audio_interrupted":
                await websocket.send_json({"event": "clear", "streamSid": sid})

    async with asyncio.TaskGroup() as tasks:
        speaking = []
        async for message in websocket.iter_json():
            if message["event"] == "start":
                speaking.append(tasks.create_task(speak(message["streamSid"])))
            elif message["event"] == "media":
                await session.send_audio(base64.b64decode(message["media"]["payload"]))
            elif message["event"] == "stop":
                break
        for task in speaking:
            task.cancel()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    cr.configure()
    uvicorn.run(app, host="127.0.0.1", port=8000)
